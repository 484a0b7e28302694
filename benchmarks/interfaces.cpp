// The C and C++ columns of benchmarks/interfaces.py. It is linked to an export named "model".
//
//     driver c|c++ ACTION THREADS CALLERS SECONDS RESULT INPUT...
//
// It prints the mean seconds of a call, and writes the first input's first output to RESULT. An
// input file has a tensor for each of the model's inputs: its sizes as int64, and then its data.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <deque>
#include <fstream>
#include <functional>
#include <thread>

#include "firesteel.hpp"
#include "model.h"

using Clock = std::chrono::steady_clock;
using Call = std::function<void(size_t turn)>;
using firesteel::check;

struct Request {
    std::vector<firesteel::Tensor> tensors;
    std::vector<fs_tensor> raw;
};

static std::deque<std::vector<char>> memory;

static firesteel::Tensor blank(const fs_spec &spec, const std::vector<int64_t> &shape) {
    size_t bytes = spec.element_bytes;
    for (int64_t size : shape) bytes *= size;
    return {memory.emplace_back(bytes).data(), bytes, shape, spec.dtype};
}

static Request read_request(const firesteel::Engine &engine, const char *path) {
    std::ifstream file(path, std::ios::binary);
    Request request;
    for (const fs_spec &spec : engine.inputs()) {
        std::vector<int64_t> shape(spec.rank);
        file.read(reinterpret_cast<char *>(shape.data()), spec.rank * sizeof(int64_t));
        fs_tensor raw = request.tensors.emplace_back(blank(spec, shape)).raw;
        file.read(static_cast<char *>(raw.data), raw.bytes);
        request.raw.push_back(raw);
    }
    return request;
}

static Call refit(firesteel::Engine &engine, bool is_c) {
    std::map<std::string, firesteel::Tensor> update;
    std::vector<const char *> names;
    std::vector<fs_tensor> values;
    for (const fs_spec &spec : engine.weights()) {
        firesteel::Tensor weight = blank(spec, {spec.shape, spec.shape + spec.rank});
        std::fill_n(static_cast<float *>(weight.raw.data), weight.raw.bytes / sizeof(float), 0.5f);
        update.emplace(spec.name, weight);
        names.push_back(spec.name);
        values.push_back(weight.raw);
    }
    if (!is_c) return [&engine, update](size_t) { engine.refit(update); };
    return [&engine, names, values](size_t) {
        check(fs_refit(engine.get(), int(names.size()), names.data(), values.data()));
    };
}

static Call in_c(const std::string &action, fs_engine *engine, int threads,
                 const std::vector<Request> &requests) {
    if (action == "load")
        return [threads](size_t) {
            fs_engine *made;
            check(fs_engine_create(&model_model, threads, &made));
            fs_engine_destroy(made);
        };
    fs_stream *stream = nullptr;
    if (action == "submit") check(fs_stream_create(&stream));
    return [engine, stream, &requests](size_t turn) {
        const fs_tensor *inputs = requests[turn % requests.size()].raw.data();
        fs_tensor output = {};
        if (fs_future *future; stream) {
            check(fs_run_async(engine, stream, inputs, &output, &future));
            check(fs_future_wait(future));
            fs_future_destroy(future);
        } else {
            check(fs_run(engine, inputs, &output));
        }
        free(output.data);
    };
}

static Call in_cpp(const std::string &action, firesteel::Engine &engine, int threads,
                   const std::vector<Request> &requests) {
    if (action == "load") return [threads](size_t) { firesteel::Engine(model_model, threads); };
    auto stream = action == "submit" ? std::make_shared<firesteel::Stream>() : nullptr;
    return [&engine, stream, &requests](size_t turn) {
        const auto &inputs = requests[turn % requests.size()].tensors;
        if (stream) engine.submit(inputs, *stream).get();
        else engine.run(inputs);
    };
}

// Each caller makes whole rounds of `period` calls.
static double mean_seconds(const Call &call, int callers, size_t period, double seconds) {
    const auto start = Clock::now();
    auto elapsed = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
    std::atomic<size_t> calls = 0;
    std::vector<std::thread> threads;
    for (int n = 0; n < callers; n++)
        threads.emplace_back([&] {
            size_t turn = 0;
            do call(turn++);
            while (turn % period || elapsed() < seconds);
            calls += turn;
        });
    for (std::thread &thread : threads) thread.join();
    return elapsed() / calls;
}

int main(int argc, char **argv) {
    const bool is_c = std::string(argv[1]) == "c";
    const std::string action = argv[2];
    const int threads = std::stoi(argv[3]), callers = std::stoi(argv[4]);
    const double seconds = std::stod(argv[5]);
    firesteel::Engine engine(model_model, threads);
    std::vector<Request> requests;
    for (int n = 7; n < argc; n++) requests.push_back(read_request(engine, argv[n]));
    const firesteel::Tensor first = engine.run(requests[0].tensors)[0];
    std::ofstream(argv[6], std::ios::binary)
        .write(static_cast<const char *>(first.raw.data), first.raw.bytes);
    if (action == "start") return 0;
    const Call call = action == "refit" ? refit(engine, is_c)
                      : is_c            ? in_c(action, engine.get(), threads, requests)
                                        : in_cpp(action, engine, threads, requests);
    mean_seconds(call, callers, requests.size(), seconds / 4);
    std::printf("%g\n", mean_seconds(call, callers, requests.size(), seconds));
}
