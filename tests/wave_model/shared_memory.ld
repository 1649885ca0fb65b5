/* Gathers the kernels' `__shared__` variables, which are static locals here, so that a launch can fill them with
   NaN. Each has a section of its own under -fdata-sections. */
SECTIONS {
  /* The lists of devices are static locals too, and must survive a launch. */
  .tenon_devices (NOLOAD) : { *(.bss._ZZ*5tenon3gpu*devicesEv*) }
  .tenon_shared (NOLOAD) : {
    tenon_shared_begin = .;
    *(.bss._ZZ*5tenon3gpu*)
    tenon_shared_end = .;
  }
} INSERT BEFORE .bss;
