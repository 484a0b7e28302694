/* Runs an exported engine. Standard input has each input's sizes, its length and its bytes, and
   standard output gets each output's bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(void) {
    static fs_tensor inputs[16], outputs[64];
    fs_engine *engine;
    if (fs_engine_create(&model_model, 3, &engine)) return fputs(fs_last_error(), stderr), 1;
    for (int n = 0; n < (int)fs_input_count(engine); n++) {
        fs_tensor *x = &inputs[n];
        int64_t bytes;
        x->dtype = fs_input(engine, n)->dtype, x->rank = fs_input(engine, n)->rank;
        if (fread(x->shape, 8, x->rank, stdin) != (size_t)x->rank) return 2;
        if (fread(&bytes, 8, 1, stdin) != 1) return 2;
        x->bytes = bytes, x->data = malloc(bytes + 1);
        if (fread(x->data, 1, bytes, stdin) != (size_t)bytes) return 2;
    }
    if (fs_run(engine, inputs, outputs)) return fputs(fs_last_error(), stderr), 1;
    for (int n = 0; n < (int)fs_output_count(engine); n++)
        fwrite(outputs[n].data, 1, outputs[n].bytes, stdout);
    return 0;
}
