/** Choosing a kernel's size, applying it, and remembering it in the notebook. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { IOverview, ISize, IStatus, messageOf, Reasons, Resources } from './api';
import * as format from './format';
import { NotebookKernel } from './kernel';
import { askingBeforeLoss } from './parts';

const METADATA = 'raykernels';
const FIELDS = { CPU: 'CPUs', memory: 'Memory (GiB)', GPU: 'GPUs' };

/** A resource that the kernel lacks is named with zero, so that the size also says what is given up. */
export function sizeWith(resources: Resources, profile: string | null): ISize {
  const { CPU = 0, memory = 0, GPU = 0 } = resources;
  return { resources: { CPU, memory, GPU }, profile };
}

export async function resize(kernel: NotebookKernel, size: ISize): Promise<void> {
  kernel.update({ note: null, proposal: null });
  try {
    const done = await askingBeforeLoss('Resize', force =>
      kernel.act<{ size: ISize; skipped: Reasons; doubts: Reasons }>('resize', {
        resources: size.resources,
        profile: size.profile ?? '',
        force
      })
    );
    if (done) {
      const list = (lead: string, reasons: Reasons): string => {
        const named = Object.entries(reasons).map(([name, why]) => `${name} (${why})`);
        return named.length ? ` ${lead} ${named.join('; ')}.` : '';
      };
      const lacking = list('It lost', done.skipped) + list('These may differ:', done.doubts);
      const text = `Resized to ${format.resources(size.resources)}.${lacking}`;
      kernel.context.model.setMetadata(METADATA, done.size);
      kernel.update({ note: { text, level: lacking ? 'warning' : 'info' } });
    }
  } catch (error) {
    kernel.update({ note: { text: `The kernel keeps its size. ${messageOf(error)}`, level: 'warning' } });
  }
}

/** The size in the notebook's metadata. Anybody may have written that, so its shape is checked. */
export function rememberedSize(kernel: NotebookKernel): ISize | null {
  const { resources, profile = null } = (kernel.context.model.getMetadata(METADATA) ?? {}) as Record<string, unknown>;
  const amounts: unknown[] = Object.values(resources ?? {});
  const isValid =
    amounts.length > 0 &&
    !Array.isArray(resources) &&
    amounts.every(value => typeof value === 'number' && value >= 0) &&
    (profile === null || typeof profile === 'string');
  return isValid ? { resources: resources as Resources, profile } : null;
}

/** Give a new kernel its notebook's size. For a larger one that this user has not chosen, they are asked first. */
export async function applyRemembered(kernel: NotebookKernel): Promise<void> {
  const size = rememberedSize(kernel);
  if (!size || !kernel.status) {
    return;
  }
  const { resources: granted, profile } = kernel.status;
  const changes = Object.entries(size.resources).filter(([name, value]) => value !== (granted[name] ?? 0));
  if (!changes.length && size.profile === profile) {
    return;
  }
  // A kernel that reserves no memory has no limit on it.
  const isLarger =
    size.profile !== profile ||
    changes.some(([name, value]) => value > (granted[name] ?? 0) || (name === 'memory' && !value));
  const verdict = await kernel.act<'agreed' | 'declined' | 'new'>('judge-size', { size });
  if (verdict === 'new' && isLarger) {
    kernel.update({ proposal: size });
  } else if (verdict !== 'declined') {
    await resize(kernel, size);
  }
}

export async function decline(kernel: NotebookKernel, size: ISize): Promise<void> {
  kernel.update({ proposal: null });
  await kernel.act('judge-size', { size, decline: true });
}

export async function chooseSize(kernel: NotebookKernel): Promise<void> {
  if (!kernel.status) {
    return;
  }
  const body = new SizeBody(kernel.status, kernel.act<IOverview>('options'));
  const { value } = await showDialog({
    title: `Size of ${kernel.status.name}`,
    body,
    buttons: [Dialog.cancelButton(), Dialog.okButton({ label: 'Apply' })]
  });
  if (value) {
    await resize(kernel, value);
  }
}

class SizeBody extends ReactWidget {
  constructor(
    private _status: IStatus,
    private _overview: Promise<IOverview>
  ) {
    super();
    this._size = sizeWith(_status.resources, _status.profile);
  }

  getValue(): ISize {
    return this._size;
  }

  protected render(): JSX.Element {
    return <SizeForm status={this._status} overview={this._overview} onChange={size => (this._size = size)} />;
  }

  private _size: ISize;
}

function SizeForm(props: {
  status: IStatus;
  overview: Promise<IOverview>;
  onChange: (size: ISize) => void;
}): JSX.Element {
  const { status } = props;
  const [overview, setOverview] = React.useState<IOverview | null>(null);
  const [problem, setProblem] = React.useState('');
  const [size, setSize] = React.useState(sizeWith(status.resources, status.profile));
  React.useEffect(() => {
    props.overview.then(setOverview, error => setProblem(messageOf(error)));
  }, [props.overview]);

  const change = (changed: ISize): void => {
    setSize(changed);
    props.onChange(changed);
  };
  const choices = overview?.choices ?? [];
  const chosen = choices.find(choice => choice.profile === (size.profile ?? ''));
  const choose = (name: string): void => {
    const isPresent = name === (status.profile ?? '');
    const resources = isPresent ? status.resources : choices.find(choice => choice.profile === name)!.resources;
    change(sizeWith(resources, name || null));
  };
  const hasGpus = Boolean(size.resources.GPU || status.resources.GPU || overview?.total.GPU || overview?.can_grow);

  return (
    <div className="rk-Dialog rk-Size">
      {choices.some(choice => choice.profile) && (
        <>
          <label htmlFor="rk-profile">Profile</label>
          <select id="rk-profile" value={size.profile ?? ''} onChange={event => choose(event.target.value)}>
            {choices.map(({ profile, description, obstacle }) => (
              <option key={profile} value={profile} disabled={Boolean(obstacle)} title={obstacle ?? undefined}>
                {(profile || 'None') + (description && `: ${description}`) + (obstacle ? ' (needs a new kernel)' : '')}
              </option>
            ))}
          </select>
        </>
      )}
      {Object.entries(FIELDS)
        .filter(([name]) => name !== 'GPU' || hasGpus)
        .map(([name, label]) => {
          const unit = name === 'memory' ? format.GIB : 1;
          const onChange = (event: React.ChangeEvent<HTMLInputElement>): void => {
            const value = Number(event.target.value) * unit;
            change({ ...size, resources: { ...size.resources, [name]: unit > 1 ? Math.round(value) : value } });
          };
          return (
            <React.Fragment key={name}>
              <label htmlFor={`rk-${name}`}>{label}</label>
              <input
                key={size.profile}
                id={`rk-${name}`}
                className="jp-mod-styled"
                type="number"
                min={0}
                step="any"
                autoFocus={name === 'CPU' && size.profile === status.profile}
                placeholder={name === 'memory' ? 'No limit' : '0'}
                defaultValue={size.resources[name] ? format.number(size.resources[name] / unit) : ''}
                aria-describedby={`rk-${name}-room`}
                onChange={onChange}
              />
              <span id={`rk-${name}-room`} className="rk-Faint">
                {overview && room(name, overview, chosen?.max[name], status)}
              </span>
            </React.Fragment>
          );
        })}
      <p className={problem ? 'rk-Problem' : 'rk-Faint'}>
        {problem || 'The variables are kept. If some cannot be, you are asked first.'}
      </p>
    </div>
  );
}

/** Say how much more of a resource there is: on one node, in the user's quota, and in the profile. */
function room(name: string, overview: IOverview, most: number | undefined, status: IStatus): string {
  const { used, limits } = overview.quota;
  const shown = (value: number): string => format.amount(name, value);
  const parts = [`${shown(overview.most_free[name] ?? 0)} free on one node`];
  if (name in limits) {
    const own = status.state === 'hibernated' ? 0 : (status.resources[name] ?? 0);
    parts.push(`your quota allows ${shown(Math.max(0, limits[name] - (used[name] ?? 0) + own))}`);
  }
  if (most !== undefined) {
    parts.push(`the profile allows ${shown(most)}`);
  }
  return parts.join('; ');
}
