/* The body of a custom operator, in C:
 *
 *     int my_operator(const fs_operator_call *call);
 *
 * It fills the outputs and returns 0. Any other status fails the run, and is quoted in the error.
 * Several runs may call it at once. Nothing that `call` points to outlives the call. */
#ifndef FIRESTEEL_OPERATOR_H
#define FIRESTEEL_OPERATOR_H

#include <stdint.h>

typedef struct fs_operator_tensor {
    void *data;        /* Row-major, with no gaps. An input's must not be written. */
    const char *dtype; /* NumPy's name: "float32", "int64", "bool". */
    int64_t rank;
    const int64_t *shape;
} fs_operator_tensor;

typedef struct fs_operator_attribute {
    const char *name;
    int64_t count;           /* Of its numbers, or of the bytes of its text. */
    const int64_t *integers; /* Null unless it is an integer, a boolean or a list of those. */
    const double *reals;     /* The same numbers, or floats. Null for a text. */
    const char *text;        /* UTF-8, ending in a zero. Null for numbers. */
} fs_operator_attribute;

typedef struct fs_operator_call {
    int64_t input_count;
    const fs_operator_tensor *inputs;
    int64_t output_count;
    const fs_operator_tensor *outputs;
    int64_t attribute_count;
    const fs_operator_attribute *attributes; /* All that the operator declares, in that order. */
    int64_t workspace_bytes;
    void *workspace; /* Its contents start undefined. */
} fs_operator_call;

#endif
