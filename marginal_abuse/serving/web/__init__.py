"""The HTTP server's parts. All but `settings` need the `serve` extra.

A request passes the guard in `app`, then its route in `apis`, and waits in `service` for the model.
"""
