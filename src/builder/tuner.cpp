#include "builder/tuner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/threads.h"
#include "runtime/engine.h"

namespace tempra::builder {
namespace {

// After one sample each, the few that may yet be the fastest are sampled in turns.
constexpr double kFinalistFactor = 1.35;
constexpr size_t kMostFinalists = 6;
constexpr int kMostRounds = 5;
constexpr double kRoundsMicroseconds = 20000;
// A launch this long is its own sample, unless it may win.
constexpr double kLongMicroseconds = 20000;
constexpr size_t kMostRivals = 2;

std::optional<size_t> fixed_tactic() {
  if (config::text("fixed_tactic").empty()) return std::nullopt;
  size_t index = config::integer("fixed_tactic");
  log_line(Severity::warning, "fixed_tactic is {}: tactics are neither compared nor checked",
           index);
  return index;
}

/// To the nanosecond, as the cache keeps it.
double rounded(double microseconds) { return std::round(microseconds * 1000) / 1000; }

bool faster(const Option* a, const Option* b) { return a->result.time_us < b->result.time_us; }

}  // namespace

/// Times one region's options against each other, and checks the best.
class Tuner::Contest {
 public:
  Contest(Tuner& tuner, Region& region)
      : tuner_(tuner), region_(region), rig_(tuner.bench_, region) {}

  void run() {
    hold(false);
    if (region_.winner < 0) hold(true);
  }

  /// Times the winner, which was chosen some other way.
  void time_winner() {
    Option& winner = region_.options[region_.winner];
    time_once(winner, INFINITY);
    if (!winner.usable()) region_.winner = -1;
  }

 private:
  struct Entrant {
    std::unique_ptr<Rig::Trial> trial;
    std::optional<device::Timer> timer;
  };

  Rig::Trial& trial(Option& option) {
    Entrant& entrant = entrants_[&option];
    if (!entrant.trial) entrant.trial = rig_.start(option.kernel);
    return *entrant.trial;
  }

  void time_once(Option& option, double best) {
    if (!tuner_.load(region_, option)) return;
    tuner_.attempt(region_, option, [&] {
      Rig::Trial& started = trial(option);
      option.result.workspace = started.workspace();
      if (uint64_t limit = tuner_.options_.memory_limit; limit > 0 && started.workspace() > limit) {
        fail(ErrorCode::out_of_memory, "its workspace is above the memory limit");
      }
      device::Timer& timer = entrants_[&option].timer.emplace(
          tuner_.bench_.stream, [&started](bool follows) { started.launch(follows); },
          option.capturable());
      // Only on the host is a first launch free of a library's setting up.
      bool settled = tuner_.bench_.stream.device().is_synchronous() &&
                     timer.first_time() > kLongMicroseconds &&
                     (timer.first_time() > 4 * best || option.tactic.is_fallback());
      option.result.time_us = rounded(settled ? timer.first_time() : timer.sample());
    });
  }

  void hold(bool fallbacks) {
    std::vector<Option*> ranked;
    size_t finalists = 0;
    for (Option& option : region_.options) {
      if (!option.usable() || option.tactic.is_fallback() != fallbacks) continue;
      time_once(option, ranked.empty() ? INFINITY : ranked[0]->result.time_us.value());
      if (!option.usable()) {
        entrants_.erase(&option);
        continue;
      }
      ranked.insert(std::upper_bound(ranked.begin(), ranked.end(), &option, faster), &option);
      double bar = ranked[0]->result.time_us.value() * kFinalistFactor;
      finalists = 0;
      for (Option* entry : ranked) {
        if (finalists < kMostFinalists && entry->result.time_us <= bar) {
          ++finalists;
        } else {
          entrants_.erase(entry);
        }
      }
    }
    if (ranked.empty()) return;
    time_finalists(std::span(ranked).first(finalists));
    std::stable_sort(ranked.begin(), ranked.end(), faster);

    size_t rivals = tuner_.bench_.stream.device().captures() ? kMostRivals : 0;
    for (Option* option : ranked) {
      if (region_.winner >= 0 &&
          (rivals-- == 0 || option->result.time_us > region_.cost() * tuner_.close_call())) {
        break;
      }
      if (check(*option) && region_.winner < 0) {
        region_.winner = static_cast<int>(option - region_.options.data());
      }
    }
  }

  void time_finalists(std::span<Option*> finalists) {
    double best = std::max(finalists[0]->result.time_us.value(), 1.0);
    double least = finalists.size() > 1 ? 1 : 0;
    auto rounds =
        static_cast<int>(std::clamp<double>(kRoundsMicroseconds / best, least, kMostRounds));
    for (int round = 0; round < rounds; ++round) {
      for (Option* option : finalists) {
        tuner_.attempt(region_, *option, [&] {
          double time = rounded(entrants_.at(option).timer.value().sample());
          option->result.time_us = std::min(option->result.time_us.value(), time);
        });
      }
    }
  }

  /// Null if the option turns out not to work. With no option, the region's parts are run.
  const Tensor* sample(Option* option) {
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

  /// Who can vouch for the option, the most independent first.
  std::vector<Option*> witnesses(const Option& option) {
    if (!region_.parts.empty()) return {nullptr};
    std::vector<Option*> all;
    for (Option& other : region_.options) {
      if (&other != &option && (other.usable() || samples_.contains(&other))) all.push_back(&other);
    }
    auto kinship = [&](const Option* other) {
      return other->tactic.is_fallback() ? 0 : 1 + (other->tactic.source == option.tactic.source);
    };
    std::stable_sort(all.begin(), all.end(),
                     [&](const Option* a, const Option* b) { return kinship(a) < kinship(b); });
    return all;
  }

  bool check(Option& option) {
    constexpr int kMostWitnesses = 3;
    if (!option.usable()) return false;
    if (option.tactic.is_fallback() && region_.parts.empty()) return option.checked = true;
    bool tf32 = (tuner_.regions_.flags() & TEMPRA_REGION_TF32) != 0;
    std::string objection;
    int heard = 0;
    for (Option* witness : witnesses(option)) {
      const Tensor* expected = sample(witness);
      if (expected == nullptr) continue;
      const Tensor* found = sample(&option);
      if (found == nullptr) return false;
      auto difference = disagreement(region_, tf32, *found, *expected);
      if (!difference) return option.checked = true;
      if (heard++ == 0) {
        objection = fmt::format("its output differs from that of {} {}",
                                witness != nullptr ? witness->tactic.name : "the separate layers",
                                *difference);
      }
      if (witness == nullptr || witness->tactic.is_fallback() || heard == kMostWitnesses) break;
    }
    if (heard == 0) return option.checked = true;  // It is the only one that runs.
    option.result.rejected = objection;
    log_line(Severity::warning, "layer {} ({}): the tactic {} is rejected: {}",
             quote(region_.layer), region_.summary(), option.tactic.name, objection);
    return false;
  }

  Tuner& tuner_;
  Region& region_;
  Rig rig_;
  std::map<const Option*, Entrant> entrants_;
  std::map<const Option*, Tensor> samples_;
};

Tuner::Tuner(RegionTable& regions, runtime::WeightStore& weights, const Tuning& options)
    : regions_(regions),
      options_(options),
      bench_(weights, regions.threads()),
      fixed_tactic_(fixed_tactic()),
      cache_(fixed_tactic_ ? std::filesystem::path() : options.timing_cache,
             {runtime::fingerprint(regions.device()), regions.flags(),
              regions.device().shares_host_memory() ? regions.threads() : 0}) {}

double Tuner::close_call() const { return options_.effort > 2 ? 1.25 : 1.1; }

std::chrono::steady_clock::time_point Tuner::close_calls_deadline() const {
  constexpr int kSeconds[] = {0, 0, 5, 30};
  return std::chrono::steady_clock::now() + std::chrono::seconds(kSeconds[options_.effort]);
}

void Tuner::sign(plan::Plan& /*plan*/) { cache_.save(); }

void Tuner::report(std::string_view stage, size_t done, size_t total) const {
  if (options_.progress && !options_.progress({stage, done, total})) {
    fail(ErrorCode::cancelled, "the build was cancelled");
  }
}

bool Tuner::attempt(const Region& region, Option& option, const std::function<void()>& work) {
  if (!option.usable()) return false;
  try {
    work();
    return true;
  } catch (const Error& error) {
    option.result.rejected = *error.what() != '\0' ? error.what() : "it failed";
    log_line(Severity::debug, "layer {} ({}): the tactic {} is rejected: {}", quote(region.layer),
             region.summary(), option.tactic.name, error.what());
    if (error.code() == ErrorCode::out_of_memory) {
      std::lock_guard lock(mutex_);
      short_of_memory_.insert(&region);
    }
  }
  // Only a loaded kernel can have run, and so have killed the device for all the others.
  try {
    if (option.kernel) bench_.stream.synchronize();
  } catch (const Error&) {
    fail(ErrorCode::device, "{} failed in the tactic {} of layer {} ({}): {}",
         regions_.device().text(), option.tactic.name, quote(region.layer), region.summary(),
         option.result.rejected);
  }
  return false;
}

void Tuner::compile(const Region& region, Option& option) {
  if (option.code) return;
  attempt(region, option, [&] {
    option.code = regions_.device().compile(regions_.describe(region), option.tactic.name);
  });
}

void Tuner::compile(const Jobs& jobs) {
  run_in_parallel(
      jobs.size(), config::build_threads(),
      [&](size_t i) { compile(*jobs[i].first, *jobs[i].second); },
      [&](size_t done) { report("compiling", done, jobs.size()); });
}

bool Tuner::load(const Region& region, Option& option) {
  compile(region, option);
  return attempt(region, option, [&] {
    if (option.kernel) return;
    option.kernel = std::make_shared<device::Kernel>(regions_.device(), regions_.describe(region),
                                                     option.tactic.name, option.code.value());
  });
}

bool Tuner::recall(Region& region) {
  const TimingCache::Entry* entry = region.distrusts_cache ? nullptr : cache_.find(region.binary);
  if (entry == nullptr) return false;
  std::vector<Option> options = region.options;
  Option* best = nullptr;
  Option* preferred = nullptr;
  for (Option& option : options) {
    auto record = std::find_if(entry->records.begin(), entry->records.end(), [&](const auto& x) {
      return x.result.tactic == option.tactic.name;
    });
    if (record == entry->records.end()) return false;
    option.result = record->result;
    option.checked = record->checked;
    if (!option.usable() || !option.result.time_us) continue;
    if (best == nullptr || faster(&option, best)) best = &option;
    if (option.tactic.name == entry->preferred) preferred = &option;
  }
  if (preferred != nullptr) best = preferred;
  if (best == nullptr) {
    // That nothing works is worth knowing only of a joined region, which has its parts.
    auto usable = [](const Option& option) { return option.usable(); };
    if (region.parts.empty() || std::any_of(options.begin(), options.end(), usable)) return false;
  } else if (!best->checked ||
             (options_.memory_limit > 0 && best->result.workspace > options_.memory_limit)) {
    return false;
  }
  region.winner = best == nullptr ? -1 : static_cast<int>(best - options.data());
  region.options = std::move(options);
  return region.from_cache = region.tuned = true;
}

void Tuner::remember(const Region& region) {
  if (short_of_memory_.contains(&region)) return;
  TimingCache::Entry entry{region.summary(), {}, {}};
  for (const Option& option : region.options) {
    entry.records.push_back({option.result, option.checked});
    // An earlier option of the same time would be taken for the winner too.
    bool earlier = &option - region.options.data() < region.winner;
    if (region.winner >= 0 && option.usable() && option.result.time_us &&
        (earlier ? option.result.time_us <= region.cost()
                 : option.result.time_us < region.cost())) {
      entry.preferred = region.options[region.winner].tactic.name;
    }
  }
  cache_.put(region.binary, std::move(entry));
}

/// From the fixed tactic on; or else from the fallback, which needs no check.
std::vector<int> Tuner::order_without_contest(const Region& region) const {
  std::vector<int> order(region.options.size());
  std::iota(order.begin(), order.end(), 0);
  if (fixed_tactic_) {
    auto first = order.begin() + static_cast<int>(std::min(*fixed_tactic_, order.size() - 1));
    std::rotate(order.begin(), first, order.end());
  } else {
    std::stable_partition(order.begin(), order.end(),
                          [&](int i) { return region.options[i].tactic.is_fallback(); });
  }
  return order;
}

void Tuner::take_first_that_works(Region& region) {
  for (int index : order_without_contest(region)) {
    if (region.winner >= 0) break;
    if (!load(region, region.options[index])) continue;
    region.winner = index;
    if (can_be_timed(region)) Contest(*this, region).time_winner();
  }
}

void Tuner::tune(const std::set<int>& ids) {
  std::vector<Region*> cold;
  std::vector<const Region*> timed;
  std::set<int> parts;
  Jobs jobs;
  for (int id : ids) {
    Region& region = regions_[id];
    if (region.tuned || !region.viable() || recall(region)) continue;
    cold.push_back(&region);
    bool runs = can_be_timed(region);
    if (runs) timed.push_back(&region);
    if (runs && !fixed_tactic_) {
      for (Option& option : region.options) jobs.emplace_back(&region, &option);
      for (const Part& part : region.parts) parts.insert(part.region);
    } else {
      jobs.emplace_back(&region, &region.options[order_without_contest(region)[0]]);
    }
  }
  while (!load_winners(parts)) tune(parts);
  if (cold.empty()) return;
  compile(jobs);
  bench_.stock(timed);
  for (size_t i = 0; i < cold.size(); ++i) {
    report("timing", i, cold.size());
    Region& region = *cold[i];
    region.tuned = true;
    auto lost = [&](const Part& part) { return regions_[part.region].winner < 0; };
    if (std::any_of(region.parts.begin(), region.parts.end(), lost)) continue;
    if (fixed_tactic_ || !can_be_timed(region)) {
      take_first_that_works(region);
      continue;
    }
    Contest(*this, region).run();
    remember(region);
    for (Option& option : region.options) {
      if (option.checked) continue;
      option.kernel.reset();
      option.code.reset();
    }
  }
  report("timing", cold.size(), cold.size());
}

bool Tuner::load_winners(const std::set<int>& ids) {
  Jobs jobs;
  for (int id : ids) {
    Region& region = regions_[id];
    if (region.winner < 0 || region.options[region.winner].kernel) continue;
    jobs.emplace_back(&region, &region.options[region.winner]);
  }
  compile(jobs);
  bool all = true;
  for (auto [region, winner] : jobs) {
    if (load(*region, *winner)) continue;
    for (Option& option : region->options) option = {option.tactic, {option.tactic.name}};
    region->winner = -1;
    region->distrusts_cache = true;
    all = region->tuned = region->from_cache = false;
  }
  return all;
}

}  // namespace tempra::builder
