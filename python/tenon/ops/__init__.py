"""The native operators. They allocate outputs and call the C++ core, which does all validation."""
