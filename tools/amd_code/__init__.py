"""Reads the machine code of the AMD back end. It needs only Python and LLVM's binary tools."""
