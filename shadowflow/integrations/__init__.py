"""Support for the libraries that an application uses. `prometheus` is the only public module."""
