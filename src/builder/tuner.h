#pragma once

#include <chrono>
#include <functional>

#include "builder/rig.h"
#include "builder/timing_cache.h"
#include "tempra/tempra.hpp"

namespace tempra::builder {

/// Finds each region's fastest tactic that gives the right answer.
class Tuner {
 public:
  Tuner(RegionTable& regions, runtime::WeightStore& weights, const Tuning& options);
  Tuner(const Tuner&) = delete;
  Tuner& operator=(const Tuner&) = delete;
  /// Keeps the times so far, even of a build that failed or was cancelled.
  ~Tuner() { cache_.save(); }

  /// Gives each region a winner, or rejects all of its options.
  void tune(const std::set<int>& ids);
  /// Compiles and loads the winners that came from the cache. False if one of them no longer
  /// works: its region is then as yet untuned.
  bool load_winners(const std::set<int>& ids);
  /// Writes down the region's times and its winner.
  void remember(const Region& region);
  bool ran_out_of_memory(const Region& region) const { return short_of_memory_.contains(&region); }
  /// Options that are within this factor of the winner's time are close calls.
  double close_call() const;
  /// When close calls that start now must be over.
  std::chrono::steady_clock::time_point close_calls_deadline() const;
  /// Writes into the finished plan how it was tuned.
  void sign(plan::Plan& plan);
  /// Tells the caller, who may cancel.
  void report(std::string_view stage, size_t done, size_t total) const;

 private:
  class Contest;
  using Jobs = std::vector<std::pair<Region*, Option*>>;

  bool recall(Region& region);
  std::vector<int> order_without_contest(const Region& region) const;
  void take_first_that_works(Region& region);
  void compile(const Jobs& jobs);
  void compile(const Region& region, Option& option);
  bool load(const Region& region, Option& option);
  /// Runs `work`. If it fails, the option is rejected.
  bool attempt(const Region& region, Option& option, const std::function<void()>& work);

  RegionTable& regions_;
  const Tuning& options_;
  Bench bench_;
  std::optional<size_t> fixed_tactic_;
  TimingCache cache_;
  std::mutex mutex_;
  std::set<const Region*> short_of_memory_;  // Their results hold only under today's limits.
};

}  // namespace tempra::builder
