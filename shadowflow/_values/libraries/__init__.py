"""Type handlers for table libraries. `registry` imports each module on first use."""
