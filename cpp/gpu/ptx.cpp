// Defines perseus_ptx. The assembler finds the file on the include path.
asm(R"(
  .pushsection .rodata
  .global perseus_ptx
  .hidden perseus_ptx
perseus_ptx:
  .incbin "gpu/kernels.ptx"
  .byte 0
  .popsection
)");
