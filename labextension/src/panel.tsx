/** The side panel: the user's kernels, the cluster's capacity, and the present notebook's files and ports. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import { PathExt, URLExt } from '@jupyterlab/coreutils';
import { ReactWidget } from '@jupyterlab/ui-components';
import { Poll } from '@lumino/polling';
import * as React from 'react';

import { IOverview, messageOf, Reasons, Resources, Server } from './api';
import * as format from './format';
import { rayIcon } from './icons';
import { NotebookKernel } from './kernel';
import { Action, askingBeforeLoss, Bar, ReasonList, State } from './parts';

interface IKernel {
  info: {
    id: string;
    name: string;
    state: string;
    resources: Resources;
    reason: string | null;
    notebook: string | null;
    run: [done: number, cells: number] | null;
  };
  /** The path by which this server opens its notebook. */
  path: string | null;
}

interface ICluster {
  overview: IOverview;
  kernels: IKernel[];
  files: { syncing: string[]; syncing_count: number; left_out: Reasons; left_out_count: number } | null;
  ports: [remote: number, local: number][];
  has_proxy: boolean;
}

export class ClusterPanel extends ReactWidget {
  constructor(
    private _server: Server,
    private _current: () => NotebookKernel | null,
    private _open: (path: string) => void
  ) {
    super();
    this.id = 'raykernels-panel';
    this.title.icon = rayIcon;
    this.title.caption = 'Ray Kernels';
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', 'Ray Kernels');
    this.addClass('rk-Panel');
  }

  refresh(): void {
    void this._poll.refresh();
  }

  dispose(): void {
    this._poll.dispose();
    super.dispose();
  }

  protected onAfterShow(): void {
    this.refresh();
  }

  protected render(): JSX.Element {
    const cluster = this._cluster;
    const problem = this._problem && `The cluster cannot be reached. ${this._problem}`;
    return (
      <>
        {[problem, this._note].filter(Boolean).map(text => (
          <p key={text} className="rk-Banner" data-level="warning" role="status">
            {text}
          </p>
        ))}
        {!problem && cluster === undefined && <p className="rk-Faint">Asking the cluster…</p>}
        {!problem && cluster === null && (
          <p className="rk-Faint">No cluster is in use. Open a notebook on a Ray kernel.</p>
        )}
        {!problem && cluster && (
          <>
            <Section title={`Kernels of ${cluster.overview.quota.namespace}`}>
              {cluster.kernels.map(kernel => this._kernel(kernel))}
              {!cluster.kernels.length && <p className="rk-Faint">You have none.</p>}
            </Section>
            <Capacity overview={cluster.overview} />
            {this._notebook(cluster)}
          </>
        )}
      </>
    );
  }

  private _kernel({ info, path }: IKernel): JSX.Element {
    const title = PathExt.basename(path ?? info.notebook ?? '') || info.name;
    const act = (action: string, force = false): Promise<string> =>
      this._server.request('cluster', { action, id: info.id, force }, this._query);
    const hibernate = (): Promise<void> =>
      this._perform(askingBeforeLoss('Hibernate', force => act('hibernate', force)));
    const stop = async (): Promise<void> => {
      const { button } = await showDialog({
        title: `Stop ${info.name}?`,
        body: 'Its variables are lost. Checkpoints that have a name are kept.',
        buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Stop' })],
        defaultButton: 0
      });
      if (button.accept) {
        await this._perform(act('stop'));
      }
    };
    return (
      <div key={info.id} className="rk-Kernel" data-name={info.name}>
        <div className="rk-Row">
          <b title={path ?? info.notebook ?? undefined}>{title}</b>
          <State state={info.state === 'pending' ? 'waiting' : info.state} />
        </div>
        <div className="rk-Faint">
          {title !== info.name && `${info.name} · `}
          {format.resources(info.resources)}
          {info.run && ` · ${info.run[0]} of ${info.run[1]} cells`}
        </div>
        {info.reason && <div className="rk-Faint">{format.sentence(info.reason)}</div>}
        <div className="rk-Actions">
          {path && <Action label="Open" title={`Open ${title}`} run={() => this._open(path)} />}
          {['idle', 'parked'].includes(info.state) && (
            <Action label="Hibernate" title={`Hibernate ${title}`} run={hibernate} />
          )}
          <Action label="Stop" title={`Stop ${title}`} run={stop} />
        </div>
      </div>
    );
  }

  private _notebook({ files, ports, has_proxy }: ICluster): JSX.Element | null {
    const kernel = this._current();
    if (!kernel?.status) {
      return null;
    }
    const name = PathExt.basename(kernel.context.path);
    const more = (shown: number, count: number): JSX.Element | false =>
      count > shown && <p className="rk-Faint">and {count - shown} more</p>;
    const forward = (event: React.FormEvent<HTMLFormElement>): void => {
      event.preventDefault();
      const port = Number(new FormData(event.currentTarget).get('port'));
      event.currentTarget.reset();
      void this._perform(kernel.act('forward', { port }).then(() => ''));
    };
    const isLocal = ['localhost', '127.0.0.1', '[::1]'].includes(location.hostname);
    const link = (local: number): string =>
      has_proxy ? URLExt.join(this._server.settings.baseUrl, `proxy/${local}/`) : `http://127.0.0.1:${local}/`;
    return (
      <>
        <Section title={`Files of ${name}`}>
          {!files ? (
            <p className="rk-Faint">
              {kernel.status.usage
                ? 'The kernel works in your folder itself.'
                : 'They are synced when the kernel runs.'}
            </p>
          ) : (
            <>
              {!files.syncing_count && <p className="rk-Faint">In sync.</p>}
              <ReasonList reasons={Object.fromEntries(files.syncing.map(path => [path, 'syncing']))} />
              {more(files.syncing.length, files.syncing_count)}
              {files.left_out_count > 0 && <p>Left out:</p>}
              <ReasonList reasons={files.left_out} />
              {more(Object.keys(files.left_out).length, files.left_out_count)}
            </>
          )}
        </Section>
        <Section title={`Ports of ${name}`}>
          {ports.map(([remote, local]) => (
            <p key={local}>
              <a href={link(local)} target="_blank" rel="noreferrer">
                Port {remote}
              </a>{' '}
              <span className="rk-Faint">at 127.0.0.1:{local}</span>
            </p>
          ))}
          {ports.length > 0 && !isLocal && !has_proxy && (
            <p className="rk-Faint">
              These are on the Jupyter server's machine. With jupyter-server-proxy they open from here.
            </p>
          )}
          <form className="rk-Actions" onSubmit={forward}>
            <input
              name="port"
              className="jp-mod-styled"
              type="number"
              min={1}
              max={65535}
              required
              placeholder="Port"
              aria-label="Port"
            />
            <button className="rk-Action jp-mod-styled">Forward</button>
          </form>
        </Section>
      </>
    );
  }

  private get _query(): Record<string, string> {
    return { kernel: this._current()?.id ?? '' };
  }

  private async _perform(work: Promise<string | undefined>): Promise<void> {
    this._note = (await work.catch(messageOf)) ?? '';
    this.refresh();
  }

  private async _load(): Promise<void> {
    if (!this.isVisible) {
      return;
    }
    try {
      this._cluster = await this._server.request<ICluster | null>('cluster', undefined, this._query);
      this._problem = '';
    } catch (error) {
      this._problem = messageOf(error);
    }
    this.update();
  }

  private _cluster: ICluster | null | undefined;
  private _problem = '';
  private _note = '';
  private _poll = new Poll({ factory: () => this._load(), frequency: { interval: 2000, backoff: false } });
}

function Section({ title, children }: { title: string; children: React.ReactNode }): JSX.Element {
  return (
    <section>
      <h3 title={title}>{title}</h3>
      {children}
    </section>
  );
}

function Capacity({ overview }: { overview: IOverview }): JSX.Element {
  const { total, free, quota, dashboard } = overview;
  const row = (name: string, part: number, whole: number, word: string, used: number): JSX.Element => (
    <div key={name} className="rk-Capacity">
      <div className="rk-Row">
        <span>{format.capital(name)}</span>
        <span className="rk-Faint">
          {format.amount(name, part)} of {format.amount(name, whole)} {word}
        </span>
      </div>
      <Bar share={whole ? used / whole : 0} />
    </div>
  );
  const limits = Object.entries(quota.limits).filter(([name]) => name !== 'checkpoints');
  return (
    <>
      <Section title="Cluster">
        {Object.entries(total).map(([name, whole]) => row(name, free[name], whole, 'free', whole - free[name]))}
        {overview.can_grow && <p className="rk-Faint">The autoscaler can add nodes.</p>}
        {dashboard && /^https?:/.test(dashboard) && (
          <p>
            <a href={dashboard} target="_blank" rel="noreferrer">
              Ray's dashboard
            </a>
          </p>
        )}
      </Section>
      {limits.length > 0 && (
        <Section title="Your quota">
          {limits.map(([name, limit]) => row(name, quota.used[name] ?? 0, limit, 'used', quota.used[name] ?? 0))}
        </Section>
      )}
    </>
  );
}
