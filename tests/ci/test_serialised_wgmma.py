"""What a build with TENON_WERROR makes of a kernel that is planted among Hopper's, in a copy of the tree."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OPTIONS = "-DTENON_GPU=cuda", "-DTENON_CUDA_ARCHITECTURES=90a", "-DTENON_WERROR=ON"
SOURCE = "src/hopper/planted.cu"
KERNEL = """
__global__ void planted(float* out, unsigned long long a, unsigned long long b, int k_blocks) {
  float acc[4] = {};
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    asm volatile("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]) : "l"(a), "l"(b));
    asm volatile("wgmma.commit_group.sync.aligned;");
    IN_FLIGHT
    asm volatile("wgmma.wait_group.sync.aligned 0;");
  }
  for (int i = 0; i < 4; ++i) out[4 * threadIdx.x + i] = acc[i];
}
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_serialised_wgmma_fails_every_build_until_it_is_mended(tmp_path):
    subprocess.check_call(["cp", "-r", "CMakeLists.txt", "cmake", "include", "src", tmp_path], cwd=ROOT)

    def plant(statement):
        (tmp_path / SOURCE).write_text(KERNEL.replace("IN_FLIGHT", statement))

    def build():
        command = ["ninja", "-C", "build", f"CMakeFiles/tenon_cuda_hopper.dir/{SOURCE}.o"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    plant("")
    subprocess.check_call(["cmake", "-G", "Ninja", "-B", "build", *OPTIONS], cwd=tmp_path)
    assert build().returncode == 0

    plant("out[k_block] = acc[0];")
    for run in build(), build():
        assert run.returncode != 0 and "error: ptxas serialises" in run.stdout and "planted" in run.stdout

    plant("undeclared();")
    run = build()
    assert run.returncode != 0 and "undeclared" in run.stdout and "serialises" not in run.stdout

    plant("")
    assert build().returncode == 0
