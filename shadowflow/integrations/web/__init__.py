"""Request and response handling that Django, Flask and WSGI share."""
