// The C++ half of custom_operator.py: stylize PHOTO.ppm RESULT.ppm, with no Python.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>

#include "firesteel.hpp"
#include "style.h"

int main(int argc, char **argv) try {
    if (argc != 3) throw std::runtime_error("usage: stylize PHOTO.ppm RESULT.ppm");
    const firesteel::Engine engine(style_model);
    const fs_spec spec = engine.inputs()[0];

    std::ifstream photo(argv[1], std::ios::binary);
    std::string magic;
    int64_t width = 0, height = 0, levels = 0;
    (photo >> magic >> width >> height >> levels).get();
    if (magic != "P6" || levels != 255 || height != spec.shape[2] || width != spec.shape[3])
        throw std::runtime_error("the photo must be a binary PPM file of the network's size");

    // The network takes and gives planes of blue, green and red.
    std::vector<float> planes(3 * height * width);
    for (int64_t pixel = 0; pixel < height * width; pixel++)
        for (int plane : {2, 1, 0}) planes[plane * height * width + pixel] = photo.get();
    if (!photo) throw std::runtime_error("the photo is cut short");

    const firesteel::Tensor styled = engine.run({{planes, {1, 3, height, width}}})[0];

    const float *values = styled.data<float>();
    height = styled.shape()[2], width = styled.shape()[3];
    std::ofstream result(argv[2], std::ios::binary);
    result << "P6\n" << width << ' ' << height << "\n255\n";
    for (int64_t pixel = 0; pixel < height * width; pixel++)
        for (int plane : {2, 1, 0}) {
            const float value = std::clamp(values[plane * height * width + pixel], 0.f, 255.f);
            result.put(static_cast<char>(std::lrint(value)));
        }
    if (!result.flush()) throw std::runtime_error("the result cannot be written");
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
