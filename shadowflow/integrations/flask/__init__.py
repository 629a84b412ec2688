"""The integration for Flask and Werkzeug."""
