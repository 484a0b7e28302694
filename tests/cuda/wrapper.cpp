// Uses the C++ wrapper on a GPU. `x` and `y` are there, and have 3 rows of 16.
#include "firesteel.hpp"
#include "model.h"

extern "C" int through_wrapper(const float *x, float *y, float *on_host, void *stream) try {
    const firesteel::Engine engine(model_model, "cuda:0");
    const firesteel::Tensor input(x, 48, {3, 16});
    firesteel::Future future = engine.enqueue({input}, {{y, 48, {}}}, stream);
    const std::vector<int64_t> shape = engine.run({input}, {{on_host, 48, {}}})[0].shape();
    return future.get()[0].shape() != shape || shape[0] != 3 || engine.device() != "cuda:0";
} catch (const firesteel::Error &error) {
    return error.status;
}
