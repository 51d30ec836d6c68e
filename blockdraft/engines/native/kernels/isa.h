// What an instruction set's file needs. That file defines the trait `Isa`, and then includes `kernels.h`.
//
// kLanes         Floats in a vector.
// kPanelVectors  Vectors of outputs that are summed at once. It is even.
// kFloatTile     Tokens whose sums for those outputs fit the registers. kInt8Tile is at most as many.
// kLevelOffset   `dot_bytes` takes a level from 0 to 255 less this: 0 if it is unsigned, and 128 if signed.
// kWeightLimit   The largest INT8 weight that `dot_bytes` multiplies exactly. Export keeps within 64.
// fma            a * b + c.
// load_halves    Widens a vector's worth of FP16 values.
// dot_bytes      Adds to each lane the products of its four weights with the four bytes of `levels`.
// any_reach      Tells whether any lane of `a` is at least that of `b`.
#pragma once

#include <array>
#include <bit>

#include "program.h"

// Only the code after BEGIN_TARGET may use the target's instructions, so no shared function picks them up.
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(name) PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(name) PRAGMA(GCC target name)
#define END_TARGET
#endif
