"""HTTP: one channel for all clients, so that a rewrite can replace one client with another.

Each integration intercepts single requests. The client itself still handles redirects, retries,
authentication and cookies, also in a shadow.
"""
