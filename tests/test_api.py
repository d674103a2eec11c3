import inspect

import pytest

import ctx_tf


@pytest.mark.parametrize("name", [name for name in ctx_tf.__all__ if name.islower()])
def test_inspect_reads_the_signature_of_each_public_function(name):
    assert inspect.signature(getattr(ctx_tf, name)).parameters
