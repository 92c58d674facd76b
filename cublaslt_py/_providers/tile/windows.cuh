// The loader of a convolution's rows, which the copy engine takes from the image in its im2col
// mode. K goes through the filter's taps, and for each through the channels, padded to whole steps.
#pragma once

#include "schedule.cuh"

// Where a step of K lies in the weights' map, whose batches are the taps of a filter.
struct Depth {
  uint32 step, batch;

  __device__ static Depth of(const Arguments& in, const Job& job, uint32 step) {
    if (!WINDOW_AXES) return {step, job.batch};
    return {step % uint32(in.tap_steps), step / uint32(in.tap_steps)};
  }
};

// It counts, since dividing for every step would hold up the copies of a small tile.
class WindowLoader {
  Pixel pixel{};  // of the first window that this block fetches
  uint32 first;

 public:
  Depth depth;

  __device__ WindowLoader(const Arguments& in, const Job& job, uint32 rank)
      : first(rank % SHARE * (TOKENS / SHARE)), depth(Depth::of(in, job, job.first_step)) {
    uint32 row = job.token + first, tap = depth.batch;
#pragma unroll
    for (int i = 0; i < WINDOW_AXES; ++i) {
      const WindowAxis& axis = in.axes[i];
      pixel.corner[i] = row % uint32(axis.windows) * uint32(axis.stride) - uint32(axis.before);
      pixel.offsets[i] = tap % uint32(axis.taps) * uint32(axis.dilation);
      row /= uint32(axis.windows);
      tap /= uint32(axis.taps);
    }
    pixel.image = row;
  }

  __device__ void load(const Arguments& in, Stage& stage, Barrier& full) const {
#pragma unroll
    for (int i = 0; i < X_BOXES; ++i) {
      const uint32 byte = (depth.step * X_BOXES + i) * 128;
      copy_pixels<WINDOW_AXES, SHARE>(stage.x[i][first], in.x, byte, pixel, full);
    }
  }

  __device__ void advance(const Arguments& in) {
    if (++depth.step < uint32(in.tap_steps)) return;
    depth = {0, depth.batch + 1};
#pragma unroll
    for (int i = 0; i < WINDOW_AXES; ++i) {
      const uint32 dilation = in.axes[i].dilation;
      if ((pixel.offsets[i] += dilation) < uint32(in.axes[i].taps) * dilation) return;
      pixel.offsets[i] = 0;
    }
  }
};
