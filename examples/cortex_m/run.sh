#!/bin/sh
# Builds net.c from the current folder for a Cortex-M3, and runs it under qemu on inputs.bin, to labels.bin.
set -e
here=$(dirname "$0")
arm-none-eabi-gcc -mcpu=cortex-m3 -mthumb -Os -std=c99 -Wall -Wextra -Werror -pedantic -DNET_CLASSIFY_ONLY -I. \
    -nostartfiles --specs=nano.specs -T "$here/board.ld" -Wl,--print-memory-usage "$here/main.c" net.c -o net.elf
qemu-system-arm -machine lm3s6965evb -display none -semihosting-config enable=on,target=native -kernel net.elf
