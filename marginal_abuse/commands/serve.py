"""`serve BUNDLE`: answer HTTP requests with a bundle."""

from dataclasses import fields

from docstring_parser import parse

from marginal_abuse.commands.options import command_parser
from marginal_abuse.commands.score import add_scoring
from marginal_abuse.serving import Limits, serve
from marginal_abuse.serving.server import KEY_VARIABLE


def main(args: list[str]) -> None:
    parser = command_parser(
        "serve",
        "Score texts over HTTP until SIGTERM or Ctrl-C. POST /score gives the columns of `score`, "
        "/v1/moderations answers as OpenAI's API does, and /v1alpha1/comments:analyze as "
        f"Perspective's. /docs describes them. If {KEY_VARIABLE} is set, clients must send it.",
    )
    add, names = parser.add_argument, dict[str, str] | list[str] | None
    add("bundle", metavar="BUNDLE", help="The folder that `export` wrote.")
    add("--host", default="127.0.0.1", help="The address; 0.0.0.0 lets other machines connect.")
    add("--port", type=int, default=8000, help="With 0, any free port.")
    add(
        "--categories",
        type=names,
        metavar="NAMES",
        help="OpenAI's categories to answer, and the question behind each: '{hate: slur}'. With "
        "one question, give a list: '[hate]'. By default, one question answers as harassment, "
        "and several answer under their own names.",
    )
    add(
        "--attributes",
        type=names,
        metavar="NAMES",
        help="The same for Perspective's attributes. By default, one question answers as TOXICITY.",
    )
    add_scoring(parser)
    group = parser.add_argument_group("Limits")
    helps = {param.arg_name: param.description for param in parse(Limits.__doc__ or "").params}
    for own in fields(Limits):
        group.add_argument(
            f"--{own.name}", type=own.type, default=own.default, help=helps[own.name]
        )
    settings = parser.parse_args(args).as_dict()

    limits = Limits(**{own.name: settings.pop(own.name) for own in fields(Limits)})
    serve(limits=limits, **settings).wait()
