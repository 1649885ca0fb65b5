/* Gathers the kernels' `__shared__` variables, which are static locals here, so that a launch can fill them with
   NaN. Each has a section of its own under -fdata-sections. */
SECTIONS {
  .tenon_shared (NOLOAD) : {
    tenon_shared_begin = .;
    *(.bss._ZZ*5tenon3gpu*)
    tenon_shared_end = .;
  }
} INSERT BEFORE .bss;
