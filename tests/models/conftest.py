import pytest


@pytest.fixture
def compiler():
    """A network that compiles changes PyTorch's stance for the whole process."""
    torch = pytest.importorskip("torch")
    yield torch.compiler
    torch.compiler.set_stance("default")
    torch.compiler.reset()
