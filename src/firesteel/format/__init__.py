"""The engine file and the native ABI: all that the compiler and the runtime agree on."""
