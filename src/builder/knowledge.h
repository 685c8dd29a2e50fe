#pragma once

#include "builder/record.h"
#include "builder/region.h"

namespace tempra::builder {

/// What is known of regions without running them: from the timing cache, from the model's earlier
/// plans, and from this build so far.
class Knowledge {
 public:
  /// One that is `blank` neither reads nor keeps anything.
  Knowledge(RegionTable& regions, const Tuning& options, bool blank);
  Knowledge(const Knowledge&) = delete;
  Knowledge& operator=(const Knowledge&) = delete;
  /// Keeps the times so far, even of a build that failed or was cancelled.
  ~Knowledge() { cache_.save(); }

  /// Gives the region's options what is known of them.
  void recall(Region& region);
  void keep(const Region& region);
  /// Whether an earlier plan's choice for the region stands, whatever else could be timed.
  bool stands(const Region& region) const { return standing_.contains(region.digest); }
  /// Without its choices.
  Record record() const;

 private:
  void learn_from(const plan::Plan& plan);
  const Timings* find(const Region& region) const;

  RegionTable& regions_;
  const Tuning& options_;
  bool blank_;
  TimingCache cache_;
  // By digest: an earlier plan's times, with what this build adds. They stay out of the cache, as
  // they may have been taken on a device of another name or with other threads.
  std::map<std::string, Record::Entry> inherited_;
  std::set<std::string> standing_;
};

}  // namespace tempra::builder
