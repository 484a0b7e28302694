/* C bodies for the tests of custom operators. */
#include <string.h>

#include "firesteel_operator.h"

/* The power of each difference, by way of the workspace, and their sum. */
int power_difference(const fs_operator_call *call) {
    const fs_operator_tensor *x = &call->inputs[0];
    if (strcmp(x->dtype, "float32")) return 2;
    int64_t count = 1, p = call->attributes[0].integers[0];
    for (int axis = 0; axis < x->rank; axis++) count *= x->shape[axis];
    if (call->workspace_bytes != 4 * count || p < 0) return -7;
    const float *a = x->data, *b = call->inputs[1].data;
    float *d = call->workspace, *y = call->outputs[0].data, *sum = call->outputs[1].data;
    for (int64_t i = 0; i < count; i++) d[i] = a[i] - b[i];
    *sum = 0;
    for (int64_t i = 0; i < count; i++) {
        y[i] = 1;
        for (int64_t k = 0; k < p; k++) y[i] *= d[i];
        *sum += y[i];
    }
    return 0;
}

/* For each attribute: the length of its name, its count, and its last number or byte. */
int describe(const fs_operator_call *call) {
    double *row = call->outputs[0].data;
    for (int n = 0; n < call->attribute_count; n++, row += 3) {
        const fs_operator_attribute *a = &call->attributes[n];
        int64_t last = a->count - 1;
        row[0] = strlen(a->name), row[1] = a->count;
        row[2] = a->text ? a->text[strlen(a->text) - 1] : a->integers ? -a->integers[last] : a->reals[last];
    }
    return 0;
}
