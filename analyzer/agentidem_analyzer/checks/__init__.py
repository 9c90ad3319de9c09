"""Operations to findings. Pure: no I/O, no printing."""
