"""Usage: lint_commands.py BUILD

Writes BUILD/lint/compile_commands.json, the build's commands less those that would show clang-tidy the same
code again. CPU kernels are built for each instruction set, and GPU kernels for each wave model. A source
keeps only its first command, unless it has an `#if`. Each instruction set keeps at least one, which also
takes in every header that has an `#if`.
"""

import json
import re
import shlex
import sys
from pathlib import Path

CPU = Path(__file__).resolve().parents[1] / "src/cpu"


def has_variants(path: Path) -> bool:
    return re.search(r"^#\s*if", path.read_text(), flags=re.MULTILINE) is not None


def select(entries: list[dict[str, str]]) -> list[dict[str, str]]:
    headers = shlex.join(f"--include={path}" for path in sorted(CPU.rglob("*.h")) if has_variants(path))
    kept, files, instruction_sets = [], set(), set()
    for entry in entries:
        instruction_set = re.search(r"TENON_BACKEND_NAME=\W*(cpu_\w+)", entry["command"])
        if instruction_set and instruction_set[1] not in instruction_sets:
            instruction_sets.add(instruction_set[1])
            kept.append(entry | {"command": f"{entry['command']} {headers}"})
        elif entry["file"] not in files or has_variants(Path(entry["file"])):
            kept.append(entry)
        files.add(entry["file"])
    return kept


if __name__ == "__main__":
    build = Path(sys.argv[1])
    (build / "lint").mkdir(exist_ok=True)
    commands = select(json.loads((build / "compile_commands.json").read_text()))
    (build / "lint/compile_commands.json").write_text(json.dumps(commands, indent=1))
