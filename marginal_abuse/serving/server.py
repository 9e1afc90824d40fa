"""`serve`: put a run or a bundle behind HTTP. The routes are in `web`."""

import ipaddress
import logging
import os
import signal
import socket
import threading
from contextlib import AbstractContextManager, ExitStack, closing
from importlib.util import find_spec
from typing import Annotated, Any

from marginal_abuse.errors import UserError, listed
from marginal_abuse.serving.scorer import Scorer
from marginal_abuse.serving.scoring import ready_scorer
from marginal_abuse.serving.web.settings import ATTRIBUTES, CATEGORIES, Limits, Names

logger = logging.getLogger(__name__)

KEY_VARIABLE = "MARGINAL_ABUSE_API_KEY"
_PACKAGES = ("fastapi", "fastapi_offline", "prometheus_client", "uvicorn")
_WRITING_SECONDS = 5  # for clients that do not read their last reply


class Server(AbstractContextManager["Server"]):
    """A server that runs on a thread of this process. Use `serve`.

    Attributes:
        url: Where it listens, such as `http://127.0.0.1:8000`.
    """

    def __init__(self, app: Any, listener: socket.socket, timeout: float) -> None:
        """Start serving what `create_app` made, on a socket that is listening already.

        `timeout` is the most seconds that a request may take, and so bounds the wait to stop.
        """
        import uvicorn

        from marginal_abuse.serving.web.app import GentleServer

        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        config = uvicorn.Config(
            app,
            http="h11",  # it limits the size of the headers
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # an address may hold the key
            server_header=False,
            timeout_keep_alive=75,  # longer than load balancers keep an idle connection
            timeout_graceful_shutdown=int(timeout) + _WRITING_SECONDS,
        )
        self._server = GentleServer(config)

        def run() -> None:
            with closing(app.state.service):
                self._server.run([listener])

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Take no more connections, answer the requests that were accepted, and return."""
        self._server.should_exit = True
        self._thread.join()

    def wait(self) -> None:
        """Serve until SIGTERM or Ctrl-C, and then `stop`. A second signal has its usual effect."""
        server = self._server
        with ExitStack() as handlers:
            for number in (signal.SIGINT, signal.SIGTERM):
                usual = signal.signal(number, server.handle_exit)
                handlers.callback(signal.signal, number, usual)
            # Only now, since a supervisor may send its signal as soon as it reads this.
            logger.info(f"Listening at {self.url}. See /docs there.")
            while self._thread.is_alive() and not server.should_exit:
                self._thread.join(0.05)
        if not server.should_exit:
            raise RuntimeError("The server stopped by itself.")
        logger.info("Stopping, once the requests in flight are answered.")
        self.stop()


def serve(
    bundle: str | os.PathLike[str] | Scorer,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    categories: Names = None,
    attributes: Names = None,
    api_key: Annotated[str | None, "python only"] = None,
    limits: Limits = Limits(),  # noqa: B008 (frozen)
    **scoring: Any,
) -> Server:
    """Score texts over HTTP until SIGTERM or Ctrl-C.

    POST /score gives the columns of `score`, /v1/moderations answers as OpenAI's API does, and
    /v1alpha1/comments:analyze as Perspective's. /docs describes them. If MARGINAL_ABUSE_API_KEY is
    set, clients must send it.

    Args:
        bundle: The folder that `export` or `fit` wrote. In Python, a loaded `Scorer` too.
        host: The address. By default only this machine can connect; 0.0.0.0 lets others.
        port: With 0, any free port.
        categories: OpenAI's categories to answer, and the question behind each: '{hate: slur}'.
            With one question, give a list: '[hate]'. By default, one question answers as
            harassment, and several answer under their own names.
        attributes: The same for Perspective's attributes. By default, one question answers as
            TOXICITY.
        api_key: What clients must send, in place of MARGINAL_ABUSE_API_KEY.
        limits: The most that the server accepts.
        **scoring: Arguments of `Scorer.load`, such as `threshold` or `backend`.

    Returns:
        The server, running in the background. Use it in a `with` block, or call its `wait`.
    """
    if not all(map(find_spec, _PACKAGES)):
        raise UserError("Serving needs more packages: pip install 'marginal-abuse[serve]'")
    from marginal_abuse.serving.web.apis import ANALYZE, MODERATIONS, why_no_moderations
    from marginal_abuse.serving.web.app import create_app
    from marginal_abuse.serving.web.service import Service

    key = _key(api_key)
    scorer = ready_scorer(bundle, scoring)
    category_decisions = CATEGORIES.decisions(scorer.tasks, categories)
    attribute_decisions = ATTRIBUTES.decisions(scorer.tasks, attributes)
    service = Service(scorer, limits)
    listener = _listen(host, port)
    app = create_app(
        service, category_decisions, attribute_decisions, key
    )  # last: from here on, it must be closed

    logger.info(f"Scoring with the {scorer.backend} backend.")
    if obstacle := why_no_moderations(category_decisions, scorer.thresholds):
        logger.warning(f"{MODERATIONS} will refuse requests. {obstacle}")
    else:
        logger.info(f"{MODERATIONS} answers {CATEGORIES.describe(category_decisions)}.")
    logger.info(f"{ANALYZE} answers {ATTRIBUTES.describe(attribute_decisions)}.")
    if scorer.context:
        logger.warning(
            f"The model reads {listed(scorer.context)} before each text. /score requires it, but "
            "the other two APIs score a request that lacks it as a text with no context."
        )
    if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning(f"Anyone who can reach this port can use it. {KEY_VARIABLE} sets a key.")
    return Server(app, listener, limits.timeout)


def _key(given: str | None) -> str | None:
    """Return the API key that clients must send: the `given` one, the environment's, or None."""
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is None:
        return None
    key = key.strip()  # a key that is read from a file ends with a line break
    if not (key and key.isascii() and key.isprintable()):
        raise UserError(
            "The API key must be printable ASCII, and not empty. To serve without a key, unset "
            f"{KEY_VARIABLE}."
        )
    return key


def _listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens at the address, or raise a `UserError` that says why not."""
    if not host or not 0 <= port < 2**16:  # an empty host would mean every address
        raise UserError(f"Give a host and a port from 0 to 65535, not {host!r} and {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
    return listener
