/* For each input on standard input, writes the label and then the outputs, all as floats. */
#include <stdio.h>

#include "net.h"

int main(void) {
    static net_input input[NET_INPUT_SIZE];
    static net_scratch scratch;
    static float output[NET_OUTPUT_SIZE];
    if (sizeof scratch != NET_SCRATCH_BYTES) return 1;
    while (fread(input, sizeof input, 1, stdin) == 1) {
        const float label = (float)net_classify(input, &scratch);
        net_run(input, &scratch, output);
        fwrite(&label, sizeof label, 1, stdout);
        fwrite(output, sizeof output, 1, stdout);
    }
    return 0;
}
