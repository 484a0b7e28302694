// The C interface with ownership and exceptions. It needs C++17.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "firesteel.h"

namespace firesteel {

struct Error : std::runtime_error {
    fs_status status;
    Error(fs_status status, const char *message) : std::runtime_error(message), status(status) {}
};

inline void check(fs_status status) {
    if (status != FS_OK) throw Error(status, fs_last_error());
}

template <class T> inline constexpr fs_dtype dtype_of = FS_OTHER;
template <> inline constexpr fs_dtype dtype_of<bool> = FS_BOOL;
template <> inline constexpr fs_dtype dtype_of<float> = FS_FLOAT32;
template <> inline constexpr fs_dtype dtype_of<double> = FS_FLOAT64;
template <> inline constexpr fs_dtype dtype_of<int8_t> = FS_INT8;
template <> inline constexpr fs_dtype dtype_of<int16_t> = FS_INT16;
template <> inline constexpr fs_dtype dtype_of<int32_t> = FS_INT32;
template <> inline constexpr fs_dtype dtype_of<int64_t> = FS_INT64;
template <> inline constexpr fs_dtype dtype_of<uint8_t> = FS_UINT8;
template <> inline constexpr fs_dtype dtype_of<uint16_t> = FS_UINT16;
template <> inline constexpr fs_dtype dtype_of<uint32_t> = FS_UINT32;
template <> inline constexpr fs_dtype dtype_of<uint64_t> = FS_UINT64;

// A view of the caller's memory, or an output. Copies of an output share its memory.
class Tensor {
  public:
    template <class T>
    Tensor(const T *data, size_t count, const std::vector<int64_t> &shape,
           fs_dtype dtype = dtype_of<T>)
        : raw{const_cast<T *>(data), count * sizeof(T), dtype, int(shape.size()), {}} {
        if (shape.size() > FS_MAX_RANK) throw Error(FS_SHAPE_ERROR, "the rank is too high");
        std::copy(shape.begin(), shape.end(), raw.shape);
    }
    template <class T>
    Tensor(const std::vector<T> &data, const std::vector<int64_t> &shape)
        : Tensor(data.data(), data.size(), shape) {}
    template <class T> Tensor(std::vector<T> &&, const std::vector<int64_t> &) = delete;

    std::vector<int64_t> shape() const { return {raw.shape, raw.shape + raw.rank}; }

    template <class T> const T *data() const {
        if (dtype_of<T> != raw.dtype) throw Error(FS_INPUT_ERROR, "the tensor has another type");
        return static_cast<const T *>(raw.data);
    }

    fs_tensor raw;

  private:
    friend class Engine;
    friend class Future;
    explicit Tensor(const fs_tensor &output) : raw(output), owner(output.data, std::free) {}

    static std::vector<Tensor> adopt(std::vector<fs_tensor> &outputs) {
        std::vector<Tensor> tensors;
        for (fs_tensor &output : outputs) tensors.push_back(Tensor(output));
        outputs.clear();
        return tensors;
    }

    std::shared_ptr<void> owner;
};

class Stream {
  public:
    Stream() {
        fs_stream *made;
        check(fs_stream_create(&made));
        handle.reset(made);
    }
    void synchronize() { fs_stream_synchronize(handle.get()); }

  private:
    friend class Engine;
    std::unique_ptr<fs_stream, void (*)(fs_stream *)> handle{nullptr, fs_stream_destroy};
};

// Its destructor waits for the run.
class Future {
  public:
    const std::vector<Tensor> &get() {
        check(fs_future_wait(run->handle));
        if (!run->pending.empty()) run->outputs = Tensor::adopt(run->pending);
        return run->outputs;
    }
    bool done() const { return fs_future_done(run->handle); }
    void cancel() { fs_future_cancel(run->handle); }

  private:
    friend class Engine;
    Future() = default;

    struct Run {
        fs_future *handle = nullptr;
        std::vector<Tensor> inputs, outputs;
        std::vector<fs_tensor> pending;
        ~Run() {
            fs_future_destroy(handle);
            for (fs_tensor &output : pending) std::free(output.data);
        }
    };
    std::unique_ptr<Run> run = std::make_unique<Run>();
};

class Engine {
  public:
    explicit Engine(const fs_model &model, int threads = 0) {
        fs_engine *made;
        check(fs_engine_create(&model, threads, &made));
        handle.reset(made);
    }

    // On "cpu", "cuda" or a GPU such as "cuda:1".
    Engine(const fs_model &model, const std::string &device, int threads = 0) {
        fs_engine *made;
        check(fs_engine_create_on(&model, device.c_str(), threads, &made));
        handle.reset(made);
    }

    std::string device() const { return fs_engine_device(get()); }
    fs_engine *get() const { return handle.get(); }
    std::vector<fs_spec> inputs() const { return specs(fs_input); }
    std::vector<fs_spec> outputs() const { return specs(fs_output); }
    std::vector<fs_spec> weights() const { return specs(fs_weight); }

    std::vector<std::vector<int64_t>> infer_shapes(const std::vector<Tensor> &given) const {
        std::vector<fs_tensor> found(fs_output_count(get()));
        check(fs_infer_shapes(get(), raw(given).data(), found.data()));
        std::vector<std::vector<int64_t>> shapes;
        for (const Tensor &output : Tensor::adopt(found)) shapes.push_back(output.shape());
        return shapes;
    }

    std::vector<Tensor> run(const std::vector<Tensor> &given) const {
        std::vector<fs_tensor> found(fs_output_count(get()));
        check(fs_run(get(), raw(given).data(), found.data()));
        return Tensor::adopt(found);
    }

    // Into the memory that `outputs` view, which for an engine on a GPU may be there.
    std::vector<Tensor> run(const std::vector<Tensor> &given,
                            const std::vector<Tensor> &outputs) const {
        std::vector<fs_tensor> found = places(outputs);
        check(fs_run(get(), raw(given).data(), found.data()));
        return filled(outputs, found);
    }

    // The same, on a `cudaStream_t`, as `fs_enqueue` does it.
    [[nodiscard]] Future enqueue(const std::vector<Tensor> &given,
                                 const std::vector<Tensor> &outputs, void *cuda_stream) const {
        Future future;
        std::vector<fs_tensor> found = places(outputs);
        check(fs_enqueue(get(), cuda_stream, raw(given).data(), found.data(), &future.run->handle));
        future.run->outputs = filled(outputs, found);
        return future;
    }

    // The memory that the inputs view must last until the future is done.
    [[nodiscard]] Future submit(const std::vector<Tensor> &given, Stream &stream) const {
        Future future;
        Future::Run &run = *future.run;
        run.inputs = given;
        run.pending.resize(fs_output_count(get()));
        check(fs_run_async(get(), stream.handle.get(), raw(given).data(), run.pending.data(),
                           &run.handle));
        return future;
    }

    void refit(const std::map<std::string, Tensor> &update) {
        std::vector<const char *> names;
        std::vector<fs_tensor> values;
        for (const auto &[name, value] : update) {
            names.push_back(name.c_str());
            values.push_back(value.raw);
        }
        check(fs_refit(get(), int(names.size()), names.data(), values.data()));
    }

  private:
    std::vector<fs_spec> specs(const fs_spec *(*at)(const fs_engine *, int)) const {
        std::vector<fs_spec> found;
        while (const fs_spec *spec = at(get(), int(found.size()))) found.push_back(*spec);
        return found;
    }

    std::vector<fs_tensor> raw(const std::vector<Tensor> &given) const {
        if (given.size() != size_t(fs_input_count(get())))
            throw Error(FS_INPUT_ERROR, "there must be one tensor for each input");
        std::vector<fs_tensor> tensors;
        for (const Tensor &tensor : given) tensors.push_back(tensor.raw);
        return tensors;
    }

    std::vector<fs_tensor> places(const std::vector<Tensor> &outputs) const {
        if (outputs.size() != size_t(fs_output_count(get())))
            throw Error(FS_INPUT_ERROR, "there must be one tensor for each output");
        std::vector<fs_tensor> tensors;
        for (const Tensor &tensor : outputs) tensors.push_back(tensor.raw);
        return tensors;
    }

    static std::vector<Tensor> filled(std::vector<Tensor> outputs,
                                      const std::vector<fs_tensor> &found) {
        for (size_t n = 0; n < outputs.size(); n++)
            if (outputs[n].raw.data) outputs[n].raw = found[n];
            else outputs[n] = Tensor(found[n]);
        return outputs;
    }

    std::unique_ptr<fs_engine, void (*)(fs_engine *)> handle{nullptr, fs_engine_destroy};
};

}  // namespace firesteel
