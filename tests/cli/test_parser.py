"""The search flags come from the fields of `Decoding`."""

from dataclasses import asdict

import pytest

from vlp.cli.parser import Parser, add_search_flags, decoding_flags
from vlp.cli.settings import DataclassParser
from vlp.decoding import Decoding


@pytest.mark.parametrize("parser_type", [Parser, DataclassParser])
def test_every_decoding_setting_has_a_typed_flag_with_its_help(parser_type):
    parser = parser_type(prog="vlp caption")
    add_search_flags(parser)
    assert decoding_flags(parser.parse_args([])) == {}

    settings = asdict(Decoding(sample=True, top_p=0.5))
    arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()]
    assert repr(decoding_flags(parser.parse_args(arguments))) == repr(settings)
    assert "1 is greedy search" in " ".join(parser.format_help().split())
