"""The HTTP server's parts. All but `limits` and `names` need the `serve` extra.

A request passes through `guard`, then its API's route, then `service`, and waits in `batcher`.
"""
