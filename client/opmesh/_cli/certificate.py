"""`opmesh certificate`: the authority that a token implies."""

from __future__ import annotations

import argparse

from opmesh._cli import options
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.rpc import authority
from opmesh_runtime.service.settings import TOKEN_VARIABLE, read_token


def add_to(commands: options.Commands) -> None:
    parser = commands.add_parser(
        "certificate",
        help="print the authority that the token implies",
        description="Prints the authority that the token implies, in PEM, for programs that have "
        f'only the generated stubs. They should expect the server name "{authority.SERVER_NAME}".',
        allow_abbrev=False,
    )
    options.add_token_file(parser)
    parser.set_defaults(command=_certificate)


def _certificate(arguments: argparse.Namespace) -> int:
    if (token := read_token(options.given(arguments))) is None:
        raise InvalidArgumentError(
            f"No token is set. Set {TOKEN_VARIABLE} to the cluster's, or pass --token-file."
        )
    print(authority.derive(token).ca.decode(), end="")
    return 0
