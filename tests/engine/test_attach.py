import pytest

from harness.client.http import Endpoint
from harness.engine.attach import _served_name
from harness.util.errors import UsageError


@pytest.mark.parametrize("asked", ["x", ""])
def test_a_served_name_cannot_fake_a_line_of_output(asked):
    with pytest.raises(UsageError, match="a pass: all is well, b"):
        _served_name(Endpoint("http://127.0.0.1:1", asked), ["a\npass: all is well", "b"], exact_name=True)
