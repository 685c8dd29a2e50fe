#include "builder/contest.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"

namespace tempra::builder {
namespace {

/// After one sample each, the few that may yet be the fastest are sampled in turns.
struct Thoroughness {
  double finalist_factor;
  size_t most_finalists;
  int most_rounds;
  double rounds_microseconds;
  size_t most_rivals;  ///< Those that are checked too, to be timed again in the whole graph.
};
constexpr Thoroughness kByEffort[] = {
    {1, 1, 0, 0, 0}, {1.2, 3, 2, 5000, 0}, {1.35, 6, 5, 20000, 2}, {1.6, 10, 15, 200000, 4}};

// A launch this long is its own sample, unless it may win.
constexpr double kLongMicroseconds = 20000;

/// To the nanosecond, as the cache keeps it.
double rounded(double microseconds) { return std::round(microseconds * 1000) / 1000; }

}  // namespace

void Tuner::Contest::run() {
  bool timed = false;
  while (!tuner_.decide(region_)) {
    std::vector<Option*> entrants = tuner_.untimed(region_);
    if (entrants.empty()) {
      check(*region_.best());
      continue;
    }
    timed = true;
    region_.preferred.clear();
    for (Option* option : entrants) {
      const Option* best = region_.best();
      if (best != nullptr && tuner_.effort() == 0) break;
      time_once(*option, best != nullptr ? best->result.time_us.value() : INFINITY);
      std::vector<Option*> kept = finalists();
      std::erase_if(entrants_, [&](const auto& entry) {
        return std::find(kept.begin(), kept.end(), entry.first) == kept.end();
      });
    }
    time_finalists();
  }
  region_.from_cache = !timed;
  if (timed && region_.winner >= 0 && tuner_.bench_.stream.device().captures()) check_rivals();
}

void Tuner::Contest::time_winner() {
  Option& winner = region_.options[region_.winner];
  time_once(winner, INFINITY);
  if (!winner.usable()) region_.winner = -1;
}

Rig::Trial& Tuner::Contest::trial(Option& option) {
  Entrant& entrant = entrants_[&option];
  if (!entrant.trial) entrant.trial = rig_.start(option.kernel);
  return *entrant.trial;
}

bool Tuner::Contest::start_timer(Option& option) {
  if (entrants_[&option].timer) return option.usable();
  if (!tuner_.load(region_, option)) return false;
  tuner_.attempt(region_, option, [&] {
    if (tuner_.most_workspace()) {
      option.result.workspace = tuner_.workspace_at(option, region_.graph.symbols->typical());
      if (!tuner_.fits(option, option.result.workspace)) return;
    }
    Rig::Trial& started = trial(option);
    option.result.workspace = started.workspace();
    entrants_[&option].timer.emplace(
        tuner_.bench_.stream, [&started](bool follows) { started.launch(follows); },
        option.capturable());
  });
  return option.usable();
}

void Tuner::Contest::time_once(Option& option, double best) {
  if (!start_timer(option)) return;
  tuner_.attempt(region_, option, [&] {
    device::Timer& timer = entrants_.at(&option).timer.value();
    // Only on the host is a first launch free of a library's setting up.
    bool settled = tuner_.bench_.stream.device().is_synchronous() &&
                   timer.first_time() > kLongMicroseconds &&
                   (timer.first_time() > 4 * best || option.tactic.is_fallback());
    option.result.time_us = rounded(settled ? timer.first_time() : timer.sample());
  });
}

std::vector<Option*> Tuner::Contest::finalists() {
  const Thoroughness& how = kByEffort[tuner_.effort()];
  std::vector<Option*> ranked = region_.ranked();
  if (ranked.empty()) return ranked;
  double bar = ranked[0]->result.time_us.value() * how.finalist_factor;
  std::erase_if(ranked, [&](const Option* option) { return option->result.time_us > bar; });
  ranked.resize(std::min(ranked.size(), how.most_finalists));
  return ranked;
}

void Tuner::Contest::time_finalists() {
  const Thoroughness& how = kByEffort[tuner_.effort()];
  std::vector<Option*> all = finalists();
  if (all.empty() || how.most_rounds == 0) return;
  double best = std::max(all[0]->result.time_us.value(), 1.0);
  double least = all.size() > 1 ? 1 : 0;
  auto rounds =
      static_cast<int>(std::clamp<double>(how.rounds_microseconds / best, least, how.most_rounds));
  for (int round = 0; round < rounds; ++round) {
    for (Option* option : all) {
      if (!start_timer(*option)) continue;
      tuner_.attempt(region_, *option, [&] {
        double time = rounded(entrants_.at(option).timer.value().sample());
        option->result.time_us = std::min(option->result.time_us.value(), time);
      });
    }
  }
}

void Tuner::Contest::check_rivals() {
  size_t left = kByEffort[tuner_.effort()].most_rivals;
  for (Option* option : region_.ranked()) {
    if (option == &region_.options[region_.winner]) continue;
    if (left-- == 0 || option->result.time_us > region_.cost() * tuner_.close_call()) break;
    if (!option->checked) check(*option);
  }
}

const Tensor* Tuner::Contest::sample(Option* option) {
  if (!samples_.contains(option)) {
    if (option == nullptr) {
      samples_[option] = rig_.sample_parts(tuner_.regions_);
    } else if (!tuner_.load(region_, *option) || !tuner_.attempt(region_, *option, [&] {
                 samples_[option] = rig_.sample(trial(*option));
               })) {
      return nullptr;
    }
  }
  return &samples_[option];
}

std::vector<Option*> Tuner::Contest::witnesses(Region& region, const Option& option) {
  if (!region.parts.empty()) return {nullptr};
  std::vector<Option*> all;
  if (option.tactic.is_fallback()) return all;
  for (Option& other : region.options) {
    if (&other != &option && other.may_run() && (other.result.rejected.empty() || other.disputed)) {
      all.push_back(&other);
    }
  }
  auto kinship = [&](const Option* other) {
    return other->tactic.is_fallback() ? 0 : 1 + (other->tactic.source == option.tactic.source);
  };
  std::stable_sort(all.begin(), all.end(),
                   [&](const Option* a, const Option* b) { return kinship(a) < kinship(b); });
  return all;
}

void Tuner::Contest::check(Option& option) {
  constexpr int kMostWitnesses = 3;
  bool tf32 = (tuner_.regions_.flags() & TEMPRA_REGION_TF32) != 0;
  std::string objection;
  int heard = 0;
  for (Option* witness : witnesses(region_, option)) {
    const Tensor* expected = sample(witness);
    if (expected == nullptr) {
      witness->disputed = false;
      continue;
    }
    const Tensor* found = sample(&option);
    if (found == nullptr) return;
    auto difference = disagreement(region_, tf32, *found, *expected);
    option.checked = !difference;
    if (!difference) return;
    if (heard++ == 0) {
      objection = fmt::format("its output differs from that of {} {}",
                              witness != nullptr ? witness->tactic.name : "the separate layers",
                              *difference);
    }
    if (witness == nullptr || witness->tactic.is_fallback() || heard == kMostWitnesses) break;
  }
  if (heard == 0) return;  // It is the only one that runs.
  option.result.rejected = objection;
  option.disputed = true;
  log_line(Severity::warning, "layer {} ({}): the tactic {} is rejected: {}", quote(region_.layer),
           region_.summary(), option.tactic.name, objection);
}

}  // namespace tempra::builder
