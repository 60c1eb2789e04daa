/* The stock std brings unwind tables for the whole program, an eighth of the x86-64 agent. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) } } INSERT AFTER .text;
