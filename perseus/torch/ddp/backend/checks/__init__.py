"""The checks for gradients that a program sums itself, as FSDP and ZeRO do."""
