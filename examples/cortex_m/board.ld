/* A small part: linking fails if the firmware needs more. The stack comes first, so that overflowing it faults. */
MEMORY {
    FLASH (rx) : ORIGIN = 0, LENGTH = 40000
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 8000
}
ENTRY(reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) *(.ARM.exidx*) } > FLASH
    .bss (NOLOAD) : { . += 1024; stack_top = .; *(.bss*) } > RAM
}
