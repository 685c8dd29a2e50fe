#pragma once

#include <chrono>
#include <functional>

#include "builder/knowledge.h"
#include "builder/rig.h"

namespace tempra::builder {

/// Finds each region's fastest tactic that is allowed and gives the right answer.
///
/// A winner follows from the times and checks that are known, and from nothing else. The device is
/// used only to learn more, so a build that knows it all already makes the same plan.
class Tuner {
 public:
  Tuner(RegionTable& regions, runtime::WeightStore& weights, const Tuning& options);

  /// Gives each region a winner, or leaves it with no usable option.
  void tune(const std::set<int>& ids);
  /// Compiles and loads the winners that are not yet. False if one of them turns out not to work
  /// or to fit: its region is then as yet untuned.
  bool load_winners(const std::set<int>& ids);
  /// Writes down the winner that the region was given in the whole graph.
  void remember(Region& region);
  /// Whether the build takes each region's likeliest tactic, and runs nothing.
  bool runs_nothing() const;
  bool ran_out_of_memory(const Region& region) const;
  /// Options that are within this factor of the winner's time are close calls.
  double close_call() const;
  /// When close calls that start now must be over.
  std::chrono::steady_clock::time_point close_calls_deadline() const;
  /// For each point, also one that will be left out: pins must lead to leaving it out again.
  void note_choices(const plan::Plan& point);
  /// Writes into the finished plan how it was tuned, and tells the selector.
  void sign(plan::Plan& plan);
  /// Tells the caller, who may cancel.
  void report(std::string_view stage, size_t done, size_t total) const;

 private:
  class Contest;
  using Jobs = std::vector<std::pair<Region*, Option*>>;

  bool holds_contest(const Region& region) const;
  /// 0 once the time limit has passed.
  int effort() const;
  /// The options whose times are still wanted.
  std::vector<Option*> untimed(Region& region) const;
  /// False if there is more to time or to check first.
  bool decide(Region& region) const;
  /// Decides the regions, and those that what is learned bears on.
  void settle(std::set<int> ids, int effort);
  std::vector<Region*> find_undecided(const std::set<int>& ids);
  void hold_contests(std::vector<Region*> regions, std::set<int>& ids);
  void add_jobs(Region& region, Jobs& jobs) const;
  /// Fails or warns, where the caller expects nothing to be timed.
  void note_miss(Region& region);
  std::vector<int> order_without_contest(const Region& region) const;
  void take_first_that_works(Region& region);

  std::optional<uint64_t> most_workspace() const;
  uint64_t workspace_at(const Option& option, const ir::Ints& symbols);
  /// Bars the option if that is more than it may have.
  bool fits(Option& option, uint64_t workspace) const;
  bool fits_at_largest(const Region& region, Option& option);

  void compile(const Jobs& jobs);
  void compile(const Region& region, Option& option);
  bool load(const Region& region, Option& option);
  /// Runs `work`. If it fails, the option is rejected.
  bool attempt(const Region& region, Option& option, const std::function<void()>& work);

  RegionTable& regions_;
  const Tuning& options_;
  Bench bench_;
  std::optional<size_t> fixed_tactic_;
  Knowledge knowledge_;
  std::chrono::steady_clock::time_point deadline_;
  int effort_ = 0;
  bool cut_short_ = false;
  bool missed_ = false;
  std::vector<Record::Choice> choices_;
  std::mutex mutex_;
  std::set<const Region*> short_of_memory_;
};

}  // namespace tempra::builder
