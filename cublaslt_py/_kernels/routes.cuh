// Which rows each expert has, as the sort kernel leaves it and the product kernels read it.
// Given: Ids, the type of the experts' numbers, with CHOICES of them in a row; Tiles and Order.
// Each may be Absent, and all are in a dense product. SHARING neighbouring rows of out have one row
// of x.
#pragma once

#include "memory.cuh"

constexpr bool ROUTED = present<Ids> || present<Tiles>;

// Some of an expert's rows, whose tiles run side by side so that they read its weights once.
struct alignas(16) Band {
  uint32 expert, first_row, rows, first_tile;
};

// One tile's rows, as places in the order, and which tile of the weights they meet.
struct Piece {
  uint32 expert, first, rows, across;
};

struct Routes {
  Matrix<Ids> ids;
  int64 experts;
  Band* tiles;    // the first holds their number; then each tile's band
  uint32* order;  // the rows of out, expert by expert

  // `experts` for any id that names none.
  template <class Id = Ids>
  __device__ uint32 expert_of(uint32 row) const {
    const Id id = ids.data[ids.index({}, row / CHOICES, row % CHOICES)];
    return min(uint64(int64{id}), uint64(experts));
  }

  __device__ uint32 tile_count() const { return tiles->first_tile; }

  __device__ Band band_of(uint32 tile) const { return tiles[1 + tile]; }

  // Items go down a band's tiles first. Those share its rows evenly, in multiples of UNIT.
  template <int HEIGHT, int UNIT>
  __device__ static Piece piece(const Band& band, uint32 item, uint32 across) {
    static_assert(HEIGHT % UNIT == 0);
    const uint32 down = (band.rows + HEIGHT - 1) / HEIGHT, units = (band.rows + UNIT - 1) / UNIT;
    const uint32 within = item - band.first_tile * across;
    if (down == 1) return {band.expert, band.first_row, band.rows, within};
    const uint32 start = units * (within % down) / down * UNIT;
    const uint32 end = min(units * (within % down + 1) / down * UNIT, band.rows);
    return {band.expert, band.first_row + start, end - start, within / down};
  }

  __device__ uint32 out_row(uint32 place) const { return present<Order> ? order[place] : place; }
};
