// The weight decoder: from a stage's stored bytes to wgmma's operand.
//
// wgmma wants values 2t and 2t + 1 of every eight in lane t of a row's four. So all four load the
// same 16 bytes, which shared memory broadcasts, and each picks its own.
#pragma once

#include "layout.cuh"

// A whole number below 256 is a Half as it stands: a subnormal one, on a linear scale. One fused
// multiply-add lifts it as far as a Half can and takes its zero point away, exactly. The sums are
// multiplied by what is left over.
constexpr bool IS_FP4 = same<Weight, float4_e2m1fn>;
constexpr bool IS_SIGNED = same<Weight, int8> || same<Weight, int4_t>;
constexpr bool IS_CODED = DECODES && !is_float8<Weight>;
constexpr float LIFT = same<Half, float16> ? 0x1p15f : 0x1p127f;
constexpr float CODE_UNIT = 1 / integer_bias<Half>;
// float16 has no range to spare for that, if the weights are then scaled. Its two nibbles go at the
// end of 1024 and of 64 instead, where they count whole.
constexpr uint32 BASES = REPEATS ? 0x54006400 : 0;
constexpr float LEFT_OVER = !IS_CODED || REPEATS ? 1 : (IS_FP4 ? 0.5f : 1) / CODE_UNIT;
constexpr int CODE_OF_ZERO = IS_SIGNED ? 1 << (bits_of<Weight> - 1) : 0;

// FP4 becomes the byte 64 + 8 * value, at the end of the Half 0.5. That needs no lifting, and its
// zero has so few bits that it can be multiplied by a scale of few bits, exactly.
constexpr uint32 ONE_HALF = same<Half, float16> ? 0x3800 : 0x3f00;
constexpr float FP4_ZERO = 0.5f + 16 * CODE_UNIT;
constexpr bool SCALES_ZERO =
    IS_FP4 && SCALES_WEIGHTS &&
    (same<BlockScaleB, float8_e4m3fn> || same<BlockScaleB, float8_e8m0fnu>);

// Both halves are the factor of row r, or of row r + 8. This costs no instruction.
__device__ inline Pair for_row(Pair both, int lower) {
  Pair pair;
  if (lower)
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(pair) : "r"(both));
  if (!lower)
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(pair) : "r"(both));
  return pair;
}

// Unlike __byte_perm, a selector with its top bit set gives the byte's sign.
__device__ inline uint32 pick_bytes(uint32 low, uint32 high, uint32 selectors) {
  uint32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
  return picked;
}

// Four FP4 values as a byte each. A table gives 0 where the sign is set, so each sign has its own.
__device__ inline uint32 fp4_codes(uint32 nibbles) {
  const uint32 zero = threadIdx.y;  // or ptxas would put each constant in a register afresh
  return pick_bytes(0x4c484440 + zero, 0x70605850, nibbles) +
         pick_bytes(0x34383c40 + zero, 0x10202830, nibbles ^ 0x8888);
}

// The codes of this lane's pair i in 16 bytes. A high nibble stays 16 times too large.
__device__ Pair code_pair(const uint32 (&words)[4], int i) {
  const uint32 t = threadIdx.x % 4;
  if constexpr (IS_FP4) {
    const uint32 nibbles = pick_bytes(words[i / 2 * 2], words[i / 2 * 2 + 1], 0x40 + 0x11 * t);
    return pick_bytes(fp4_codes(nibbles), ONE_HALF + threadIdx.y, i % 2 ? 0x5352 : 0x5150);
  }
  constexpr bool nibbles = bits_of<Weight> == 4;
  Pair pair = nibbles ? pick_bytes(words[i], 0, 0x1111 * t)
                      : pick_bytes(words[2 * i], words[2 * i + 1], 0x0100 + 0x0202 * t);
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;"  // (pair & mask) ^ signs
      : "=r"(pair)
      : "r"(pair), "n"(nibbles ? 0x00f0000f : 0x00ff00ff),
        "n"(BASES + CODE_OF_ZERO * (nibbles ? 0x100001 : 0x10001)));
  return pair;
}

template <class W = Weight>
__device__ Pair weight_pair(const uint32 (&words)[4], int i, const RowFactors& factors, int lower) {
  const auto factor = [&](int word) { return for_row(factors.words[word], lower); };
  Pair pair;
  if constexpr (SCALES_ZERO) {
    const Pair zeros = multiply_add<Half>(factors.words[0], pair_of<Half>(-FP4_ZERO, -FP4_ZERO));
    return multiply_add<Half>(code_pair(words, i), factor(0), for_row(zeros, lower));
  } else if constexpr (IS_FP4) {
    pair = multiply_add<Half>(code_pair(words, i), pair_of<Half>(1, 1),
                              pair_of<Half>(-FP4_ZERO, -FP4_ZERO));
  } else if constexpr (IS_CODED) {
    constexpr float plain_zero = -CODE_OF_ZERO * CODE_UNIT;
    Pair lift = pair_of<Half>(LIFT, bits_of<W> == 4 ? LIFT / 16 : LIFT);
    Pair zero = HAS_ZERO ? factor(ZERO_WORD) : pair_of<Half>(plain_zero, plain_zero);
    if constexpr (REPEATS) {
      lift = pair_of<Half>(1, 1);
      zero =
          multiply_add<Half>(zero, pair_of<Half>(1 / CODE_UNIT, 1 / CODE_UNIT), BASES | 0x80008000);
    }
    pair = multiply_add<Half>(code_pair(words, i), lift, zero);
  } else {
    pair = dequantized_pair<Half, W>(words[i], 0);
  }
  if constexpr (HAS_FRACTION) {
    const Pair scale = SCALES_WEIGHTS ? factor(0) : pair_of<Half>(1, 1);
    return multiply_add<Half>(pair, scale, factor(ZERO_WORD + 1));
  }
  return SCALES_WEIGHTS ? multiply_add<Half>(pair, factor(0)) : pair;
}

// Which of a stage's RowFactors are this thread's, for one of the block's tiles.
__device__ inline int row_pair(int tile) { return tile * 32 + threadIdx.x % 128 / 4; }

// A thread's stored weights for CHUNK of K, from a tile and a k on in a stage.
template <bool = DECODES>
struct Chunk {
  static constexpr int PER_LOAD = 128 / bits_of<Weight>, LOADS = CHUNK / PER_LOAD;
  struct Operand {
    Pair pairs[4];  // rows r and r + 8, and then both 8 further along K
  };

  uint32 words[TOGETHER][2][LOADS][4];
  RowFactors factors[TOGETHER][(CHUNK + SPAN - 1) / SPAN];

  __device__ void load(const Stage& stage, const Factors& all, uint32 round, int tile, int k) {
    const uint32 lane = threadIdx.x % 32;
    const uint32 row = tile * 64 + threadIdx.x % 128 / 32 * 16 + lane / 4;
    const uint32 start = row * ROW_BYTES + lane / 4 * ROW_BYTES / 128 * 16;
#pragma unroll
    for (int t = 0; t < TOGETHER; ++t) {
#pragma unroll
      for (int i = 0; i < 2 * LOADS; ++i) {
        const uint32 swizzled = start ^ (k / PER_LOAD + i / 2) * 16;
        const uint8* from = stage.weights[64 * t + i % 2 * 8] + swizzled;
        uint32(&to)[4] = words[t][i % 2][i / 2];
        if constexpr (IS_CODED) {
          const uint4 loaded = *reinterpret_cast<const uint4*>(from);
          memcpy(to, &loaded, sizeof loaded);
        } else {  // FP8 is converted from two adjacent bytes, so these loads do the picking
          to[0] = reinterpret_cast<const uint16*>(from)[lane % 4];
          to[1] = reinterpret_cast<const uint16*>(from)[lane % 4 + 4];
        }
      }
#pragma unroll
      for (int i = 0; (SCALES_WEIGHTS || HAS_ZERO) && i < CHUNK; i += SPAN) {
        factors[t][i / SPAN] = all.rows[(round ? SPANS : 0) + (k + i) / SPAN][row_pair(tile + t)];
      }
    }
  }

  __device__ Operand operand(int tile, int k) const {
    Operand decoded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = k + i / 2 * 8;
      decoded.pairs[i] = weight_pair(words[tile][i % 2][at / PER_LOAD], at % PER_LOAD / 8,
                                     factors[tile][k / SPAN], i % 2);
      asm volatile("" : "+r"(decoded.pairs[i]));  // or it may be put off until among the wgmmas
    }
    return decoded;
  }
};

// Weights of x's own width are read by wgmma where they lie.
template <>
struct Chunk<false> {
  using Operand = uint64;

  const uint8* start;

  __device__ void load(const Stage& stage, const Factors&, uint32, int tile, int k) {
    start = stage.weights[tile * 64] + k * sizeof(X);
  }

  __device__ Operand operand(int tile, int k) const {
    return Descriptor(start).at(tile * 64 * ROW_BYTES + k * sizeof(X));
  }
};
