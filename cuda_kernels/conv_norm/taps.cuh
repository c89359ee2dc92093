// Which input pixels a cell's convolution reads, along one axis.
#pragma once

// Pixel p of a cell's window reads, with tap t of the filter, at (p * PerPixel + t * PerTap + Start) / Divisor if that
// is a whole number. It counts from `First`, and is below `Reach`. Only a transposed convolution has a `Divisor`.
template <int Window, int Taps, int PerPixel, int PerTap, int Start, int Divisor, int First, int Reach>
struct Axis {
  static constexpr int kWindow = Window, kTaps = Taps, kFirst = First, kReach = Reach;
  static constexpr int kStep = Window * PerPixel / Divisor;  // from one cell to the next

  // Or -1.
  static constexpr int offset(int pixel, int tap) {
    const int place = pixel * PerPixel + tap * PerTap + Start;
    return place % Divisor == 0 ? place / Divisor - First : -1;
  }

  // The input pixels of neighbouring cells.
  static constexpr int span(int cells) { return kStep * (cells - 1) + Reach; }
};
