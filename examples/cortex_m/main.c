/* Bare-metal firmware that classifies each input in the host's inputs.bin, and writes labels.bin, by semihosting. */
#include "net.h"

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, READ_BINARY = 1, WRITE_BINARY = 5, FINISHED = 0x20026, FAILED = 0x20023 };

extern char stack_top[];
static net_input input[NET_INPUT_SIZE];
static net_scratch scratch;

static int32_t ask_host(uint32_t request, uintptr_t argument) {
    register uint32_t r0 __asm__("r0") = request;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return (int32_t)r0;
}

static int32_t file_request(uint32_t request, uintptr_t a, uintptr_t b, uintptr_t c) {
    const uintptr_t arguments[] = {a, b, c};
    return ask_host(request, (uintptr_t)arguments);
}

void reset(void) {
    const int32_t inputs = file_request(OPEN, (uintptr_t) "inputs.bin", READ_BINARY, 10);
    const int32_t labels = file_request(OPEN, (uintptr_t) "labels.bin", WRITE_BINARY, 10);
    while (inputs >= 0 && file_request(READ, inputs, (uintptr_t)input, sizeof input) == 0) {
        const int32_t label = net_classify(input, &scratch);
        file_request(WRITE, labels, (uintptr_t)&label, sizeof label);
    }
    ask_host(EXIT, inputs >= 0 && labels >= 0 ? FINISHED : FAILED);
}

static void fault(void) { ask_host(EXIT, FAILED); }

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
