"""Records the serving function's I/O, and replays it to a shadow. It knows no client library."""
