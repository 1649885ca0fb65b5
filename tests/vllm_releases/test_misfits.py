"""The check can fail: a small plugin fits a made-up vLLM, until one edit to that makes it drift."""

import pytest

from tests.vllm_releases.misfits import Release, Replacement

VLLM = {
    "__init__": """
TABLE = {"Lazy": ".base:Base"}
def __getattr__(name): return TABLE[name]
""",
    "envs": """
if TYPE_CHECKING: FLAG: bool = False
variables = {"FLAG": lambda: 0}
def __getattr__(name): return variables[name]()
""",
    "api": "from .base import Config, helper, Base as Exported",
    "base": """
@dataclass
class Config:
    size: int
def helper(x, scale=1): ...
class Root:
    def __init__(self, device): ...
class Base(Root):
    supports_x = False
    @abstractmethod
    def forward(self, x, out=None): ...
    def write_cache(self, key, value): ...
""",
    "engine": """
def choose(backend, heads=0): ...
def step(impl):
    impl.write_cache(1, value=2)
    choose(backend=1)
""",
}
PLUGIN = """
import vllm.engine
from vllm import Lazy, envs
Kernel = find("Kernel")
class Mixin:
    def forward(self, x, out=None): ...
class Ours(Mixin, Kernel):
    supports_x = True
    def __init__(self, device): super().__init__(device)
    def write_cache(self, key, value): ...
def use():
    from vllm.api import Config, helper
    return envs.FLAG, Lazy.forward, helper(1, scale=2), Config(size=1)
def _choose(stock, **question): return question["backend"]
"""
MOVED = {"Kernel": ("vllm.newer:Kernel", "vllm.api:Exported")}
REPLACEMENTS = [Replacement("plugin:_choose", 1, "vllm.engine:choose", "vllm.engine")]


def findings(root, old="", new=""):
    assert any(old in text for text in VLLM.values())
    files = {f"vllm/{name}.py": text.replace(old, new) for name, text in VLLM.items()}
    for name, text in (files | {"tenon/vllm/plugin.py": PLUGIN}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Release(root, root, MOVED, REPLACEMENTS).findings()


def test_a_plugin_that_fits_has_only_its_spare_place_reported(tmp_path):
    assert findings(tmp_path) == (set(), set(), {"vllm.newer:Kernel"})


@pytest.mark.parametrize(
    ("old", "new", "misfit"),
    [
        ("from .base", "from .gone", "there is no module vllm.gone"),
        ("def helper", "def assistant", "vllm.base has no helper"),
        ("from .base", "if TYPE_CHECKING: from .base", "vllm.api has no Config"),
        ('"Lazy"', '"Idle"', "vllm has no Lazy"),
        (".base:Base", ".base:Gone", "vllm.base has no Gone"),
        ('"FLAG"', '"OTHER"', "vllm.envs has no FLAG"),
        ("def forward", "def run", "Base has no forward"),
        ("as Exported", "as Other", "no place in MOVED has Kernel"),
        ("def write_cache", "@abstractmethod\n    def reset", "Ours does not implement reset"),
        ("out=None", "out=None, *, scale=None", "Mixin.forward lacks scale"),
        ("x, out=None", "hidden, out=None", "Mixin.forward has x in the place of hidden"),
        ("key, value)", "value, key)", "Ours.write_cache has key in the place of value"),
        ("key, value)", "key)", "Ours.write_cache missing a required argument: 'value'"),
        ("value=2", "value=2, skip=f(3)", "Ours.write_cache lacks skip, which vllm.engine:4 passes"),
        ("scale=1", "factor=1", "its call of helper: got an unexpected keyword argument 'scale'"),
        ("x, scale=1", "*, scale=1", "its call of helper: too many positional arguments"),
        ("size: int", "size: int\n    kind: str", "its call of Config: missing a required argument: 'kind'"),
        ("self, device", "self", "its call of __init__: too many positional arguments"),
        ("def choose", "def select", "vllm.engine has no choose"),
        ("choose(backend, ", "choose(name, ", "_choose missing a required argument: 'backend'"),
        ("choose(backend=1)", "choose(1)", "_choose, called at vllm.engine:5: too many positional arguments"),
        ("choose(backend=1)", "pass", "nothing in vllm.engine calls choose"),
    ],
)
def test_drift_is_reported(tmp_path, old, new, misfit):
    assert f"tenon.vllm.plugin: {misfit}" in findings(tmp_path, old, new).misfits


@pytest.mark.parametrize("name", ["supports_x", "write_cache"])
def test_an_override_of_nothing_is_reported(tmp_path, name):
    assert findings(tmp_path, name, "renamed").unheard == {f"Ours.{name}"}
