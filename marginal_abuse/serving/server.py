"""`serve`: put a run or a bundle behind HTTP. The routes are in `web`."""

import ctypes
import gc
import ipaddress
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from marginal_abuse.data.source import as_list
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import StrPath
from marginal_abuse.serving.scorer import Scorer
from marginal_abuse.serving.scoring import ready_scorer
from marginal_abuse.serving.web.settings import ATTRIBUTES, CATEGORIES, Limits, Names
from marginal_abuse.tasks import dotted
from marginal_abuse.tasks.actions import can_flag

if TYPE_CHECKING:
    from marginal_abuse.serving.web.app import GentleServer
    from marginal_abuse.serving.web.service import Model

logger = logging.getLogger(__name__)

KEY_VARIABLE = "MARGINAL_ABUSE_API_KEY"
_PACKAGES = ("fastapi", "fastapi_offline", "prometheus_client", "pyjson5", "uvicorn")
_POLL_SECONDS = 0.05
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_HANGUP = [signal.SIGHUP] if os.name == "posix" else []


class Server(AbstractContextManager["Server"]):
    """A server that runs on a thread of this process. Use `serve`.

    Attributes:
        url: Where it listens, such as `http://127.0.0.1:8000`.
    """

    def __init__(
        self,
        server: "GentleServer",
        listener: socket.socket,
        load: Callable[[], "Model"] | None,
    ) -> None:
        """Run a server on a socket that is listening already. `load` reads its model again."""
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self._server = server
        self._load = load
        self._changing = threading.Lock()
        self._thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Drain, take no more connections, answer the requests that were accepted, and return."""
        self._server.should_exit = True
        self._thread.join()
        with self._changing:
            self._load = None
            self._server.service.close()

    def reload(self) -> str:
        """Load the same path again, and return the model's id once the old one has been freed.

        Requests are answered meanwhile. If the new model cannot be loaded, is unfit, or would break
        a client of the old one, raise a `UserError` and keep the old one.
        """
        service = self._server.service
        with self._changing:
            try:
                if not self._load:
                    raise UserError("Only a running server that was given a path can reload.")
                old, new = service.model, self._load()
                if new.scorer.context != old.scorer.context:
                    raise UserError(
                        f"The new model reads {listed(new.scorer.context) or 'no context'}, and "
                        f"clients send {listed(old.scorer.context) or 'none'}. Restart to use it."
                    )
                if lost := sorted(old.names() - new.names()):
                    raise UserError(
                        f"The new model does not answer {listed(lost, 30)}, which clients may rely "
                        "on. Restart to use it. --categories and --attributes fix the APIs' names."
                    )
            except Exception:
                service.metrics.reloads.labels("failed").inc()
                raise
            service.use(new)
            service.metrics.reloads.labels("ok").inc()
            _announce(new)
            while old.requests:
                time.sleep(_POLL_SECONDS)
            del old
            gc.collect()
            with suppress(OSError, AttributeError):  # glibc would keep much of what was freed
                ctypes.CDLL("libc.so.6").malloc_trim(0)
            return new.id

    def wait(self, hangups: list[object] | None = None) -> None:
        """Serve until SIGTERM or Ctrl-C, and then `stop`. A second signal has its usual effect.

        SIGHUP calls `reload`. `hangups` is the list that an earlier handler of it has added to.
        """
        server = self._server
        pending = [] if hangups is None else hangups
        with ExitStack() as handlers:

            def on_signal(number: int, _: object) -> None:
                if number in _STOP_SIGNALS:
                    server.should_exit = True
                    handlers.close()
                else:
                    pending.append(number)

            for number in (*_STOP_SIGNALS, *_HANGUP):
                handlers.callback(signal.signal, number, signal.signal(number, on_signal))
            # Only now, since a supervisor may send its signal as soon as it reads this.
            logger.info(f"Listening at {self.url}. See /docs there.")
            while self._thread.is_alive() and not server.should_exit:
                self._thread.join(_POLL_SECONDS)
                if pending:
                    pending.clear()  # first, so that a signal during this reload brings another
                    try:
                        self.reload()
                    except Exception as error:
                        logger.warning(f"Still serving {server.service.model.id}. {error}")
        if not server.should_exit:
            raise RuntimeError("The server stopped by itself.")
        logger.info("Stopping, once the requests in flight are answered.")
        self.stop()


def serve(
    bundle: StrPath | Scorer,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    categories: Names = None,
    attributes: Names = None,
    cors_origins: Sequence[str] = (),
    allow_unfit: bool = False,
    no_key: bool = False,
    api_key: Annotated[str | None, "python only"] = None,
    limits: Limits = Limits(),  # noqa: B008 (frozen)
    **scoring: Any,
) -> Server:
    """Score texts over HTTP until SIGTERM or Ctrl-C. SIGHUP loads the model again.

    POST /score gives the columns of `score`, /v1/moderations answers as OpenAI's API does,
    /v1alpha1/comments:analyze as Perspective's, and /predict as text-embeddings-inference. /docs
    describes them. If MARGINAL_ABUSE_API_KEY is set, clients must send it.

    Args:
        bundle: The folder that `build`, `export` or `fit` wrote. In Python, a loaded `Scorer` too,
            whose `mute_unfit` is then called unless `allow_unfit` is set.
        host: The address. By default only this machine can connect; 0.0.0.0 lets others, with
            a key.
        port: With 0, any free port.
        categories: OpenAI's categories to answer, and the question behind each: '{hate: slur}'.
            With one question, give a list: '[hate]'. By default, each question answers under its
            own name, and one with a general name such as `label` as harassment.
        attributes: The same for Perspective's attributes, where the general name is TOXICITY.
        cors_origins: The sites whose pages may call the server from a browser, such as
            https://example.org, or '*' for all.
        allow_unfit: Let decisions that were found unfit to ship flag texts.
        no_key: Let anyone who can reach the address use it, with no key.
        api_key: What clients must send, in place of MARGINAL_ABUSE_API_KEY.
        limits: The most that the server accepts.
        **scoring: Arguments of `Scorer.load`, such as `threshold` or `backend`.

    Returns:
        The server, running in the background. Use it in a `with` block, or call its `wait`.
    """
    if not all(map(find_spec, _PACKAGES)):
        raise UserError("Serving needs more packages: pip install 'marginal-abuse[serve]'")
    from marginal_abuse.serving.web.app import GentleServer
    from marginal_abuse.serving.web.service import Model, Service

    key = _key(api_key)
    if not host or not 0 <= port < 2**16:  # an empty host would mean every address
        raise UserError(f"Give a host and a port from 0 to 65535, not {host!r} and {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with _listening(host, port):
        address: Any = socket.getaddrinfo(host, port, family)[0][4]
    if not (key or no_key or ipaddress.ip_address(address[0]).is_loopback):
        raise UserError(
            f"Anyone who can reach {host} could use the server. Set a key in {KEY_VARIABLE}, or "
            "pass --no_key if something else guards the port."
        )
    # A link is followed anew at each reload.
    source = bundle if isinstance(bundle, Scorer) else Path(bundle).absolute()

    def load() -> Model:
        scorer = ready_scorer(source, scoring)
        if not allow_unfit:
            _mute_unfit(scorer)
        return Model(scorer, categories, attributes)

    origins = [origin.rstrip("/") for origin in as_list(cors_origins)]  # as a browser sends them
    model = load()
    with _listening(host, port):
        listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
    _announce(model)
    # Last, since from here on it must be stopped.
    server = GentleServer(Service(model, limits), key, origins)
    return Server(server, listener, load if isinstance(source, Path) else None)


def _mute_unfit(scorer: Scorer) -> None:
    """Keep unfit decisions and actions from flagging, or refuse a model that has only those."""
    advice = "`evaluate` and a bundle's README.md say why. --allow_unfit overrides this."
    scorer.mute_unfit()
    least = {dotted(name, "flagged"): at for name, at in scorer.thresholds.items()}
    least |= {dotted(a["decision"], a["name"]): a["threshold"] for a in scorer.action_thresholds}
    if muted := [name for name, at in least.items() if at == math.inf]:
        if not any(map(can_flag, least.values())):
            raise UserError(f"The model in {scorer.bundle.path} was found unfit to ship. {advice}")
        logger.warning(f"Unfit to ship, and so switched off: {listed(muted, 30)}. {advice}")


def _announce(model: "Model") -> None:
    """Log which model is served, and under which names."""
    logger.info(f"Serving the model {model.id} with the {model.scorer.backend} backend.")
    if obstacle := model.why_no_moderations():
        logger.warning(f"OpenAI's route will refuse requests. {obstacle}")
    else:
        logger.info(f"OpenAI's route answers {CATEGORIES.describe(model.categories)}.")
    logger.info(f"Perspective's route answers {ATTRIBUTES.describe(model.attributes)}.")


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


@contextmanager
def _listening(host: str, port: int) -> Iterator[None]:
    """Turn a failure to look up an address, or to listen there, into a `UserError`."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error
