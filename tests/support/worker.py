"""A process that checks every operator on the back end named by its argument, and prints their names."""

import sys

from tests.support.samples import SAMPLES
from tests.support.targets import Target

if __name__ == "__main__":
    target = Target(sys.argv[1])
    for name, build in SAMPLES.items():
        target.check(build(target.fp8_type))
        print(name, flush=True)
