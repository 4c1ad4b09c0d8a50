// Threads that reduce together, always in one order: a subgroup, or the whole workgroup.
layout(constant_id = 2) const bool kTeamIsSubgroup = false;
const uint kSubgroups = kThreads / kLanes;
#define TEAM_SIZE (kTeamIsSubgroup ? kLanes : kThreads)
#define TEAM (kTeamIsSubgroup ? GROUP * kSubgroups + gl_SubgroupID : GROUP)
#define MEMBER (kTeamIsSubgroup ? LANE : THREAD)

shared float team_parts[kSubgroups];

void share_with_team(float part) {
  barrier();
  if (LANE == 0) team_parts[gl_SubgroupID] = part;
  barrier();
}

float team_sum(float x) {
  x = subgroupAdd(x);
  if (kTeamIsSubgroup) return x;
  share_with_team(x);
  x = 0;
  UNROLL for (uint i = 0; i < kSubgroups; ++i) x += team_parts[i];
  return x;
}

float team_max(float x) {
  x = subgroupMax(x);
  if (kTeamIsSubgroup) return x;
  share_with_team(x);
  UNROLL for (uint i = 0; i < kSubgroups; ++i) x = max(x, team_parts[i]);
  return x;
}
