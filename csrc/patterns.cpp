// Turns runs of young entries into patterns.
#include "patterns.h"

#include <stdexcept>

namespace flexgrad {
namespace {

class PatternWriter {
 public:
  PatternWriter(Pattern* out, int64_t room) : out_(out), end_(out + room) {}

  void add(Run run) {
    const int64_t stop = int64_t{run.start} + run.count;
    for (int64_t at = std::max<int64_t>(done_, run.start); at < stop; at = done_) {
      const int64_t line = at / kLine, lane = at % kLine, left = stop - at;
      if (line != open_.line) move_to(line);
      int slot = 0;
      while (slot < Pattern::kSlots && open_.lanes[slot] &&
             open_.cohorts[slot] != uint32_t(run.cohort))
        ++slot;
      if (slot == Pattern::kSlots) reopen(line), slot = 0;
      const int64_t count = lesser(left, kLine - lane);
      open_.lanes[slot] |= low_bits(count) << lane;
      open_.cohorts[slot] = run.cohort;
      done_ = at + (count == kLine ? left - left % kLine : count);
    }
  }

  // Fills the room that is left with patterns that no line reaches.
  void finish() {
    move_to(INT32_MAX);
    std::fill(out_, end_, open_);
  }

 private:
  void reopen(int64_t line) {
    if (out_ == end_) throw std::length_error("patterns");
    *out_++ = open_;
    open_ = {int32_t(line), {}, {}};
  }

  void move_to(int64_t line) {
    const int64_t covered = std::max<int64_t>(ceil_div(done_, kLine), 1);
    if (covered < line) reopen(covered);  // The lines between are old.
    reopen(line);
  }

  Pattern *out_, *end_, open_{};
  int64_t done_ = 0;
};

}  // namespace
}  // namespace flexgrad

using namespace flexgrad;

int fg_list_patterns(FgTensor patterns, int64_t size, FgTensor runs_, int64_t cohorts) {
  return guarded([&] {
    const Runs runs(size, runs_, nullptr, cohorts);
    PatternWriter writer(Rows(patterns).at<Pattern>(0), Rows(patterns).count());
    for (const Run* run = runs.first; run < runs.last; ++run) {
      if (runs.fits(*run)) writer.add(*run);
    }
    writer.finish();
  });
}
