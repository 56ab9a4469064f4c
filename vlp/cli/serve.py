"""`vlp serve` offers a model through a web page and a JSON interface."""

import logging
import socket

from vlp.cli.models import add_model_flags, load_model
from vlp.cli.parser import Parser, positive
from vlp.errors import UserError

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = Parser(prog="vlp serve", description="Try a model in the browser, or call it through JSON.")
    add_model_flags(parser, required=False)
    add = parser.add_argument
    add("--vqa_model", metavar="DIR", help="another model, for the questions")
    add("--host", default="127.0.0.1", help="anyone who can reach it can use the model (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--max_upload_mb", type=positive, default=100, metavar="N", help="default: %(default)s")
    flags = parser.parse_args(arguments)
    listener = _listen(flags.host, flags.port)  # A port that is taken is found before the slow imports.

    from aiohttp import web

    from vlp.pretrained import load
    from vlp.server import application, is_local

    with listener:
        model = vqa_model = load_model(flags)
        if flags.vqa_model:
            vqa_model = load(flags.vqa_model, flags.device, flags.precision, flags.tiles)
        app = application(model, vqa_model, flags.max_upload_mb, is_local(flags.host))
        host = f"[{flags.host}]" if ":" in flags.host else flags.host
        log.info("Open http://%s:%d/ ; Ctrl-C stops it", host, listener.getsockname()[1])
        web.run_app(app, sock=listener, print=None, shutdown_timeout=2)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port} ({error}); choose another --port") from None
