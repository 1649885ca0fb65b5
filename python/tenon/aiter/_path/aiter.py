"""What `import aiter` finds when this folder is on the path. It gives its place to the facade."""

import sys

from tenon.aiter._install import install

del sys.modules[__name__]
install()
