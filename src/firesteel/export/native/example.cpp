// Runs the model on zeros, directly and then on a stream. Its argument is every free size.
#include <cstdio>
#include <deque>

#include "@NAME@.h"
#include "firesteel.hpp"

static void show(const char *role, const fs_spec &spec, const std::vector<int64_t> &shape) {
    std::printf("%s %s: %s[", role, spec.name, spec.dtype_name);
    for (size_t axis = 0; axis < shape.size(); axis++)
        std::printf("%s%lld", axis ? ", " : "", static_cast<long long>(shape[axis]));
    std::printf("]\n");
}

int main(int argc, char **argv) try {
    const int64_t free_size = argc > 1 ? std::stoul(argv[1]) : 1;
    firesteel::Engine engine(@NAME@_model);
    std::printf("target %s, on %s\n", fs_engine_target(engine.get()), engine.device().c_str());

    std::deque<std::vector<char>> memory;
    std::vector<firesteel::Tensor> inputs;
    for (const fs_spec &spec : engine.inputs()) {
        std::vector<int64_t> shape(spec.shape, spec.shape + spec.rank);
        size_t bytes = spec.element_bytes;
        for (int64_t &size : shape) bytes *= size = size < 0 ? free_size : size;
        inputs.emplace_back(memory.emplace_back(bytes).data(), bytes, shape, spec.dtype);
        show("input", spec, shape);
    }

    const std::vector<firesteel::Tensor> outputs = engine.run(inputs);
    for (size_t n = 0; n < outputs.size(); n++)
        show("output", engine.outputs()[n], outputs[n].shape());

    firesteel::Stream stream;
    firesteel::Future future = engine.submit(inputs, stream);
    std::printf("outputs from the stream: %zu\n", future.get().size());
} catch (const firesteel::Error &error) {
    std::fprintf(stderr, "error %d: %s\n", error.status, error.what());
    return 1;
} catch (const std::exception &error) {
    std::fprintf(stderr, "usage: %s [FREE_SIZE] (%s)\n", argv[0], error.what());
    return 2;
}
