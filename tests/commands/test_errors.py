import pickle

import pytest
from helpers import make_photo, save_image

from dbdn_cli import DbdnError, Upscaler
from dbdn_cli.commands.console import format_flag
from dbdn_cli.utils.errors import Parameter


def test_error_names_parameter_in_python_and_flag_in_command(dbdn):
    with pytest.raises(DbdnError, match=r"^scale=17: "):
        Upscaler(scale=17)
    result = dbdn("upscale", save_image("a.png"), "-s", 17, check=False)
    result.assert_error("Error: --scale 17: ", exit_code=2)


def test_error_nested_and_pickled_keeps_its_parameters():
    cause = DbdnError(t"{Parameter('max_megapixels', 9)} is below {12.34:.1f}")
    error = pickle.loads(pickle.dumps(DbdnError(t"{'a=1'!r}: {cause}; use {Parameter('tile')}.")))
    assert str(error) == "'a=1': max_megapixels=9 is below 12.3; use tile."
    assert (
        error.format_message(format_flag) == "'a=1': --max-megapixels 9 is below 12.3; use --tile."
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": -1}, "tile=-1"),
        ({"threads": 0}, "threads=0"),
        ({"strength": 1.1}, "strength=1.1"),
        ({"strength": float("nan")}, "strength=nan"),
        ({"width": 0}, "width=0"),
        ({"scale": 2, "height": 9}, "scale or height"),
        ({"device": "tpu"}, "device=tpu"),
    ],
)
def test_upscaler_invalid_argument_names_parameter(options, message):
    with pytest.raises(DbdnError, match=message):
        Upscaler(**options)(make_photo())
